"use strict";
// Draws the report. Whatever comes from it becomes a text node, and never markup.

const PAGE_SIZE = 50;
const SEVERITIES = { urgent: "Mend now", soon: "Mend soon", suggested: "Worth doing" };
const WEIGHTS = { urgent: 10000, soon: 100, suggested: 1 };
// How many findings start out open, beyond the urgent ones.
const OPEN_FINDINGS = 3;

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const findings = new Map(report.findings.map((finding) => [finding.id, finding]));
const hasNamespaces = report.namespace === "";
const number = (value) => value.toLocaleString("en");

/** `tag` may carry classes, as in "span.pill.soon". A child is a node, a text, or nothing. */
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

function button(classes, action, ...children) {
  const node = element(`button${classes}`, ...children);
  node.type = "button";
  node.addEventListener("click", action);
  return node;
}

// The tables. A column sorts and filters by `value`, and shows `show` if it has one.

/** Lets a long name break after a slash, rather than within its tag. No valid one is cut. */
const breakable = (text) => text.slice(0, 1000).split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]);
const stacked = (main, below) =>
  element("span", ...(typeof main === "string" ? breakable(main) : [main]), below && element("small", below));
const flagged = (text, isBad) => element(isBad ? "span.is-bad" : "span", text);
const firstFew = (items, most) =>
  items.slice(0, most).join(", ") + (items.length > most ? ` and ${number(items.length - most)} more` : "");

const namespaceColumns = hasNamespaces ? [{ title: "Namespace", value: (row) => row.namespace }] : [];
const findingsColumn = {
  title: "Findings",
  worstFirst: true,
  value: (row) => row.findings.reduce((sum, id) => sum + WEIGHTS[findings.get(id).severity], 0),
  show: (row) => {
    const own = report.findings.filter((finding) => row.findings.includes(finding.id));
    return element("span", ...own.map((finding) => element(`span.pill.${finding.severity}`, finding.id)));
  },
};

const tables = [
  {
    title: "Workloads",
    noun: "containers",
    rows: report.containers,
    columns: [
      ...namespaceColumns,
      { title: "Workload", style: ".long", value: (row) => row.workload, show: (row) => stacked(row.workload, row.container) },
      { title: "Image", style: ".long", value: (row) => row.image, show: (row) => stacked(row.image, row.newer && `newer: ${row.newer}`) },
      { title: "Status", style: ".long", value: (row) => row.status, show: (row) => stacked(flagged(row.status, row.message), row.message) },
      { title: "User", value: (row) => row.user, show: (row) => element("span", row.user === "0" ? "root" : row.user.slice(0, 32) || "–") },
      { title: "Pods", style: ".number", worstFirst: true, value: (row) => row.pods },
      findingsColumn,
    ],
    words: (row) => [row.container, row.message],
  },
  {
    title: "Images",
    noun: "images",
    rows: report.images,
    columns: [
      { title: "Image", style: ".long", value: (row) => row.image, show: (row) => stacked(row.image, row.digest.slice(0, 19)) },
      { title: "Age in days", style: ".number", worstFirst: true, value: (row) => row.ageDays },
      { title: "Platforms", value: (row) => row.platforms.join(", ").replaceAll("linux/", "") },
      { title: "Base", style: ".long", value: (row) => row.base, show: (row) => stacked(row.base.split("@")[0] || "–") },
      { title: "Signature", value: (row) => row.signature },
      { title: "SBOM", value: (row) => (row.sbom === null ? "Unknown" : row.sbom ? "Yes" : "No") },
      {
        title: "Containers",
        style: ".number",
        worstFirst: true,
        value: (row) => row.containers,
        show: (row) => stacked(number(row.containers), hasNamespaces && firstFew(row.namespaces, 2)),
      },
      findingsColumn,
    ],
    words: (row) => [row.digest, ...row.namespaces],
  },
  {
    title: "Secrets",
    noun: "pull secrets",
    rows: report.secrets,
    columns: [
      ...namespaceColumns,
      { title: "Secret", style: ".long", value: (row) => row.name },
      { title: "Status", style: ".long", value: (row) => row.status, show: (row) => stacked(row.status, row.message) },
      { title: "Expires", value: (row) => row.expires?.slice(0, 16).replace("T", " ").concat(" UTC") },
      { title: "Used by", style: ".long", worstFirst: true, value: (row) => row.workloads.length, show: (row) => firstFew(row.workloads, 4) || "–" },
      findingsColumn,
    ],
    words: (row) => [row.message, ...row.workloads],
  },
];
const [, imageTable] = tables;

// What is shown: `bar` is a chart's and its bar's position, and `matches` the rows that pass the filters.
const view = { table: tables[0], bar: null, page: 0, matches: [] };
const isBlank = (value) => value === null || value === undefined || value === "";

/** Sorts once, so that filtering is a single pass. Blanks come last either way. */
function sort(table, column, isDescending) {
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  const keyed = table.rows.map((row) => ({ row, key: column.value(row) }));
  const filled = keyed.filter(({ key }) => !isBlank(key));
  filled.sort((a, b) => (isDescending ? compare(b.key, a.key) : compare(a.key, b.key)));
  table.sorted = filled.concat(keyed.filter(({ key }) => isBlank(key))).map(({ row }) => row);
  table.order = { column, isDescending };
}

function searchText(table, row) {
  const texts = () => table.columns.map((column) => column.value(row)).filter((value) => typeof value === "string");
  return (row.searchText ??= [...texts(), ...table.words(row), ...row.findings].join("\n").toLowerCase());
}

function filter() {
  const { table, bar } = view;
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const namespace = byId("namespace").value;
  const finding = byId("finding").value;
  view.matches = table.sorted.filter(
    (row) =>
      (!namespace || row.namespace === namespace || row.namespaces?.includes(namespace)) &&
      (!finding || row.findings.includes(finding)) &&
      (!bar || row.bars[bar.chart] === bar.position) &&
      words.every((word) => searchText(table, row).includes(word)),
  );
  byId("clear").hidden = !(words.length || namespace || finding || bar);
  byId("clear").textContent = bar ? `Clear “${bar.label}”` : "Clear";
  turnTo(0);
}

/** Only one page of rows is ever in the document. */
function turnTo(page) {
  const { table, matches } = view;
  const start = page * PAGE_SIZE;
  if (page < 0 || (page > 0 && start >= matches.length)) return;
  view.page = page;
  const cell = (row, column) => {
    const value = column.value(row);
    const plain = isBlank(value) ? "–" : typeof value === "number" ? number(value) : value;
    return element(`td${column.style ?? ""}`, column.show ? column.show(row) : plain);
  };
  const rows = matches.slice(start, start + PAGE_SIZE);
  byId("rows").replaceChildren(...rows.map((row) => element("tr", ...table.columns.map((column) => cell(row, column)))));
  byId("count").textContent = rows.length
    ? `${number(start + 1)} to ${number(start + rows.length)} of ${number(matches.length)} ${table.noun}`
    : `No ${table.noun}${table.rows.length ? " match" : ""}`;
  // Not `disabled`, which would take the focus from a keyboard's user on the last page.
  byId("previous").setAttribute("aria-disabled", page === 0);
  byId("next").setAttribute("aria-disabled", start + PAGE_SIZE >= matches.length);
  byId("previous").hidden = byId("next").hidden = matches.length <= PAGE_SIZE;
}

function markOrder() {
  const { columns, order } = view.table;
  columns.forEach((column, position) => {
    const direction = column !== order.column ? "none" : order.isDescending ? "descending" : "ascending";
    byId("head").children[position].setAttribute("aria-sort", direction);
  });
}

function showTable(table, { finding = "", bar = null } = {}) {
  Object.assign(view, { table, bar });
  if (!table.order) sort(table, findingsColumn, true);
  tables.forEach(({ tab }) => {
    tab.setAttribute("aria-selected", tab === table.tab);
    tab.tabIndex = tab === table.tab ? 0 : -1;
  });
  byId("panel").setAttribute("aria-labelledby", table.tab.id);
  const heading = (column) => {
    const reorder = () => {
      sort(table, column, column === table.order.column ? !table.order.isDescending : Boolean(column.worstFirst));
      markOrder();
      filter();
    };
    const cell = element(column.style === ".number" ? "th.number" : "th", button("", reorder, column.title));
    cell.scope = "col";
    return cell;
  };
  byId("head").replaceChildren(...table.columns.map(heading));
  markOrder();
  const own = report.findings.filter(({ id }) => hasFinding(table, id));
  byId("finding").replaceChildren(new Option("Any finding or none", ""), ...own.map(({ id }) => new Option(id, id)));
  byId("finding").value = finding;
  byId("finding").hidden = own.length === 0;
  filter();
}

const hasFinding = (table, id) => table.rows.some((row) => row.findings.includes(id));

/** From a finding or a chart to just its rows. */
function jumpTo(table, only) {
  byId("search").value = byId("namespace").value = "";
  showTable(table, only);
  byId("tables").focus({ preventScroll: true });
  byId("tables").scrollIntoView();
}

function drawTables() {
  tables.forEach((table, position) => {
    table.tab = button("", () => showTable(table), table.title);
    table.tab.id = `tab-${table.title.toLowerCase()}`;
    table.tab.setAttribute("role", "tab");
    table.tab.setAttribute("aria-controls", "panel");
    table.tab.addEventListener("keydown", ({ key }) => {
      const step = { ArrowRight: 1, ArrowLeft: tables.length - 1 }[key];
      if (!step) return;
      const next = tables[(position + step) % tables.length];
      showTable(next);
      next.tab.focus();
    });
    byId("tabs").append(table.tab);
  });
  const namespaces = [...new Set(report.containers.map((row) => row.namespace))].sort();
  byId("namespace").append(new Option("All namespaces", ""));
  namespaces.forEach((name) => byId("namespace").append(new Option(name, name)));
  byId("namespace").hidden = namespaces.length < 2;
  ["search", "namespace", "finding"].forEach((id) => byId(id).addEventListener("input", filter));
  byId("clear").addEventListener("click", () => {
    byId("search").value = byId("namespace").value = "";
    showTable(view.table);
    byId("search").focus();
  });
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    byId(id).addEventListener("click", () => turnTo(view.page + step));
  }
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, select")) return;
    event.preventDefault();
    byId("search").focus();
  });
  showTable(tables[0]);
}

// The overview.

function drawHeader() {
  byId("title").textContent = document.title;
  const made = `${report.generated.slice(0, 16).replace("T", " ")} UTC`;
  const parts = [report.cluster, report.selector && `labels ${report.selector}`, made];
  byId("subtitle").textContent = parts.filter(Boolean).join(" · ");
  const { totals } = report;
  const figures = [
    ["Namespaces", hasNamespaces ? totals.namespaces : null],
    ["Workloads", totals.workloads],
    ["Running containers", totals.runningContainers],
    ["Images", totals.images],
    ["Pull secrets", totals.secrets],
    ["Digests to keep", totals.digestsToKeep],
  ];
  for (const [label, value] of figures.filter(([, value]) => value !== null)) {
    byId("totals").append(element("div", element("dt", label), element("dd", number(value))));
  }
}

function examples({ examples, count }) {
  const item = ({ name, detail }) => element("li", name && element("b", name), " ", element("span.quiet", detail));
  const rest = count - examples.length;
  return element("ul", ...examples.map(item), rest > 0 && element("li.quiet", `and ${number(rest)} more`));
}

function drawFindings() {
  report.findings.forEach((finding, position) => {
    const mend = finding.mend.split("`").map((part, at) => (at % 2 ? element("code", part) : part));
    const table = tables.find((table) => hasFinding(table, finding.id));
    const show = table && button(".link", () => jumpTo(table, { finding: finding.id }), "Show in the table");
    const details = element(
      "details",
      element("summary", element(`span.pill.${finding.severity}`, SEVERITIES[finding.severity]), element("span", finding.title)),
      element("div.explanation", element("p", ...mend), examples(finding), element("p.actions", show, element("code", finding.command))),
    );
    details.open = finding.severity === "urgent" || position < OPEN_FINDINGS;
    byId("findings").append(details);
  });
  if (report.findings.length === 0) byId("findings").append(element("p.all-clear", "Nothing that was checked needs action."));

  const gap = (gap) => {
    const summary = element("summary", element("span.pill.gap", "Unknown"), element("span", `${gap.title} (${number(gap.count)})`));
    const details = element("details", summary, element("div.explanation", examples(gap)));
    details.open = gap.mayHideUrgent && report.findings.length === 0;
    return details;
  };
  if (report.unchecked.length) {
    byId("gaps").append(element("h2", "What could not be checked"), element("div.card", ...report.unchecked.map(gap)));
  }
}

function drawCharts() {
  report.charts.forEach(({ title, bars }, chart) => {
    const most = Math.max(...bars.map(({ images }) => images));
    const draw = ({ label, images, tone }, position) => {
      const fill = element(`span.fill.${tone}`);
      fill.style.width = `${(100 * images) / most}%`;
      const show = () => jumpTo(imageTable, { bar: { chart, position, label } });
      return images > 0 && button(".bar", show, element("span.label", label), element("span.track", fill), element("span.number", number(images)));
    };
    const none = report.totals.images === 0 && element("p.quiet", "No images");
    byId("charts").append(element("div.card.chart", element("h3", title), ...bars.map(draw).filter(Boolean), none));
  });
}

drawHeader();
drawFindings();
drawCharts();
drawTables();
byId("page").hidden = false;
