//! The report's page, in a real browser. `scripts/release-check browser` runs these.

use super::{
    browser::Browser,
    report::{MARKUP, troubled},
    *,
};

const FIRST_CELLS: &str = "[...document.querySelectorAll('#rows tr')].map((row) => row.cells[0].innerText.split('\\n')[0])";
const COUNT: &str = "document.getElementById('count').textContent";

async fn page() -> Option<String> {
    Some(troubled().await?.ask(&["report", "-o", "html"]).stdout().await)
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_loads_nothing_shows_markup_as_text_and_follows_dark_mode() {
    let (Some(page), Some(mut browser)) = (page().await, Browser::start()) else { return };
    browser.open(&page);
    assert_mentions(
        browser.evaluate("document.body.innerText").as_str().unwrap(),
        &[MARKUP, "Mend now"],
    );
    assert_eq!(browser.evaluate("document.images.length"), 0);

    let mut brightness = |scheme: &str| {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        browser.call("Emulation.setEmulatedMedia", json!({"features": features}));
        let red = |of| format!("+getComputedStyle(document.body).{of}.match(/\\d+/)[0]");
        ["backgroundColor", "color"].map(|of| browser.evaluate(&red(of)).as_u64().unwrap() > 128)
    };
    assert_eq!([brightness("light"), brightness("dark")], [[true, false], [false, true]]);

    let phone = json!({"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": false});
    browser.call("Emulation.setDeviceMetricsOverride", phone);
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);

    assert_eq!(browser.seen("Network.requestWillBeSent").len(), 1, "only the page itself");
    for complaint in ["Runtime.exceptionThrown", "Log.entryAdded"] {
        assert_eq!(browser.seen(complaint), [&Value::Null; 0]);
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_keyboard_alone_follows_findings_and_charts_and_sorts_and_filters() {
    let (Some(page), Some(mut browser)) = (page().await, Browser::start()) else { return };
    browser.open(&page);
    browser.tab_to("Show in the table");
    browser.press("Enter");
    assert_eq!(browser.evaluate(FIRST_CELLS), json!(["Deployment/slip"]));
    browser.tab_to("Clear");
    browser.press("Enter");
    assert_eq!(browser.evaluate(COUNT), "1 to 6 of 6 containers");

    browser.tab_to("Workload");
    for first in ["Deployment/fine", "Deployment/typo"] {
        browser.press("Enter");
        assert_eq!(browser.evaluate(FIRST_CELLS)[0], first);
    }
    ["/", "O", "l", "d"].into_iter().for_each(|key| browser.press(key));
    assert_eq!(browser.evaluate(FIRST_CELLS), json!(["Deployment/old"]));

    browser.open(&page);
    browser.tab_to("Unsigned");
    browser.press("Enter");
    assert_eq!(browser.evaluate(COUNT), "1 to 3 of 3 images");
    browser.tab_to("Images");
    browser.press("ArrowRight");
    assert_eq!(browser.evaluate(FIRST_CELLS), json!(["absent", "pull"]));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn at_30000_images_only_one_page_of_rows_is_drawn() {
    let (Some(page), Some(mut browser)) = (page().await, Browser::start()) else { return };
    let (head, rest) = page.split_once(r#"id="report">"#).unwrap();
    let (data, tail) = rest.split_once("</script>").unwrap();
    let mut report: Value = serde_json::from_str(data).unwrap();
    for table in ["containers", "images"] {
        let rows = report[table].as_array().unwrap().iter().cycle().take(30_000).enumerate();
        let renamed = rows.map(|(n, row)| {
            let mut row = row.clone();
            row["image"] = format!("registry.example/app-{n}:v1").into();
            row
        });
        report[table] = renamed.collect();
    }
    let data = report.to_string().replace('<', r"\u003c");
    browser.open(&format!(r#"{head}id="report">{data}</script>{tail}"#));

    assert!(browser.evaluate("document.querySelectorAll('*').length").as_u64().unwrap() < 2000);
    browser.tab_to("Next");
    browser.press("Enter");
    assert_eq!(browser.evaluate(COUNT), "51 to 100 of 30,000 containers");
    browser.press("/");
    browser.call("Input.insertText", json!({"text": "app-29999:"}));
    assert_eq!(browser.evaluate(COUNT), "1 to 1 of 1 containers");
}
