//! A YAML file as a tree whose scalars know where their bytes are.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    rc::Rc,
};

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, ScanError};

const MAX_DEPTH: usize = 128;
/// With aliases expanded, since a few of them can stand for billions of nodes.
const MAX_NODES: usize = 2_000_000;

pub const TEMPLATE: &str = "it is a template, such as a Helm chart's; name the image in its values";

/// One node. An alias is the very node that its anchor marks.
#[derive(Debug)]
pub enum YamlNode {
    Scalar(Scalar),
    Sequence(Vec<Rc<YamlNode>>),
    /// With merge keys applied, and each key once.
    Mapping(Vec<(Scalar, Rc<YamlNode>)>),
}

/// A value as it is written, whatever type YAML would give it: `16.10` is not `16.1`.
#[derive(Clone, Debug)]
pub struct Scalar {
    pub text: String,
    /// Where `text` stands in the file, within any quotes. `None` if it is escaped or folded there.
    pub span: Option<Range<usize>>,
    /// From 1.
    pub line: usize,
    pub is_plain: bool,
    pub is_anchored: bool,
}

/// A file's documents and comments.
pub struct YamlFile {
    pub documents: Vec<Rc<YamlNode>>,
    /// By line, each without its `#`. One that has a line to itself is marked.
    comments: HashMap<usize, (String, bool)>,
}

impl YamlNode {
    pub fn entries(&self) -> &[(Scalar, Rc<Self>)] {
        if let Self::Mapping(entries) = self { entries } else { &[] }
    }

    pub fn items(&self) -> &[Rc<Self>] {
        if let Self::Sequence(items) = self { items } else { &[] }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().iter().find(|(own, _)| own.text == key).map(|(_, node)| &**node)
    }

    /// The lines of those of `keys` that it has.
    pub fn key_lines(&self, keys: &[&str]) -> Vec<usize> {
        let line = |key: &&str| {
            self.entries().iter().find(|(own, _)| own.text == *key).map(|(own, _)| own.line)
        };
        keys.iter().filter_map(line).collect()
    }

    pub fn at(&self, path: &[&str]) -> Option<&Self> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }

    /// `None` for a null too.
    pub fn scalar(&self) -> Option<&Scalar> {
        let Self::Scalar(scalar) = self else { return None };
        let is_null =
            scalar.is_plain && matches!(&*scalar.text, "" | "~" | "null" | "Null" | "NULL");
        if is_null { None } else { Some(scalar) }
    }

    /// The scalar under `key`, unless it is empty.
    pub fn value(&self, key: &str) -> Option<&Scalar> {
        self.get(key)?.scalar().filter(|scalar| !scalar.text.is_empty())
    }

    /// Empty where there is no scalar.
    pub fn text(&self, path: &[&str]) -> &str {
        self.at(path).and_then(Self::scalar).map_or("", |scalar| scalar.text.as_str())
    }
}

impl YamlFile {
    /// JSON is read too. An error quotes nothing, since the file may hold a Secret.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut builder = TreeBuilder::new(text);
        // Joining files leaves a byte-order mark at the start of each part. These are as long.
        let source = text.replace("\n\u{feff}", "\n\n\n\n");
        for event in Parser::new_from_str(&source) {
            let (event, span) = event.map_err(|error| builder.fault(&error))?;
            builder.take(event, span.byte_range().unwrap_or_default())?;
        }
        Ok(Self { comments: builder.comments(), documents: builder.documents })
    }

    /// The comment at the end of `line`, and then those that stand alone above it, each after its line.
    pub fn comments_beside(&self, line: usize) -> Vec<(usize, &str)> {
        let at = |line: usize| Some((line, self.comments.get(&line)?));
        let above = (1..line).rev().map_while(at).take_while(|(_, (_, is_alone))| *is_alone);
        at(line).into_iter().chain(above).map(|(line, (text, _))| (line, text.as_str())).collect()
    }

    /// Each after its line, in no order.
    pub fn comments(&self) -> impl Iterator<Item = (usize, &str)> {
        self.comments.iter().map(|(line, (text, _))| (*line, text.as_str()))
    }
}

impl Scalar {
    /// What follows the first `mark`, or else all of it.
    pub fn after(&self, mark: char) -> Self {
        let start = self.text.find(mark).map_or(0, |at| at + mark.len_utf8());
        let span = self.span.as_ref().map(|span| span.start + start..span.end);
        Self { text: self.text[start..].to_owned(), span, ..self.clone() }
    }
}

/// A finished node, measured with its aliases expanded.
#[derive(Clone)]
struct Built {
    node: Rc<YamlNode>,
    size: usize,
    depth: usize,
}

/// A collection whose end is still to come.
struct Open {
    anchor: usize,
    children: Vec<Built>,
}

struct TreeBuilder<'a> {
    text: &'a str,
    line_starts: Vec<usize>,
    open: Vec<Open>,
    anchors: HashMap<usize, Built>,
    documents: Vec<Rc<YamlNode>>,
    size: usize,
    /// Quoted and block scalars, in which a `#` starts no comment.
    literals: Vec<Range<usize>>,
}

impl<'a> TreeBuilder<'a> {
    fn new(text: &'a str) -> Self {
        let after_breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        Self {
            text,
            line_starts: std::iter::once(0).chain(after_breaks).collect(),
            open: Vec::new(),
            anchors: HashMap::new(),
            documents: Vec::new(),
            size: 0,
            literals: Vec::new(),
        }
    }

    fn take(&mut self, event: Event<'_>, span: Range<usize>) -> Result<(), String> {
        match event {
            Event::Scalar(value, style, anchor, _) => {
                let node = Rc::new(YamlNode::Scalar(self.scalar(&value, style, anchor, span)));
                self.size += 1;
                self.add(Built { node, size: 1, depth: 1 }, anchor)
            }
            Event::Alias(anchor) => {
                let built = self.anchors.get(&anchor).ok_or("an alias is within its own anchor")?;
                let built = built.clone();
                self.size += built.size;
                self.add(built, 0)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                self.size += 1;
                self.open.push(Open { anchor, children: Vec::new() });
                Ok(())
            }
            Event::SequenceEnd => self.close(|items| Some(YamlNode::Sequence(items))),
            Event::MappingEnd => self.close(mapping),
            _ => Ok(()),
        }
    }

    fn scalar(
        &mut self,
        value: &str,
        style: ScalarStyle,
        anchor: usize,
        span: Range<usize>,
    ) -> Scalar {
        let is_quoted = matches!(style, ScalarStyle::SingleQuoted | ScalarStyle::DoubleQuoted);
        let is_plain = style == ScalarStyle::Plain;
        // A block scalar ends in a line break, which is no part of an image's name.
        let text = if is_quoted || is_plain { value } else { value.trim() };
        let written = self.text.get(span.clone()).unwrap_or_default();
        let offset = match (is_plain, is_quoted) {
            (true, _) => Some(0),
            (_, true) => Some(1),
            _ => written.rfind(text),
        };
        let is_verbatim = |at: &usize| {
            let rest = written.get(*at..).and_then(|rest| rest.strip_prefix(text));
            rest.is_some_and(|rest| !is_quoted || rest.starts_with(['"', '\'']))
        };
        let start = offset.filter(is_verbatim).map(|offset| span.start + offset);
        let line = self.line_of(span.start);
        if !is_plain {
            self.literals.push(span);
        }
        Scalar {
            text: text.to_owned(),
            span: start.map(|start| start..start + text.len()),
            line,
            is_plain,
            is_anchored: anchor != 0,
        }
    }

    fn close(
        &mut self,
        make: impl FnOnce(Vec<Rc<YamlNode>>) -> Option<YamlNode>,
    ) -> Result<(), String> {
        let Some(Open { anchor, children }) = self.open.pop() else { return Ok(()) };
        let size = 1 + children.iter().map(|child| child.size).sum::<usize>();
        let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
        // `{{ .Values.name }}` happens to be YAML: a mapping whose key is a mapping.
        let node = make(children.into_iter().map(|child| child.node).collect())
            .ok_or(if self.text.contains("{{") { TEMPLATE } else { "a key is a list or a map" })?;
        self.add(Built { node: Rc::new(node), size, depth }, anchor)
    }

    fn add(&mut self, built: Built, anchor: usize) -> Result<(), String> {
        if self.size > MAX_NODES {
            return Err(format!("it has more than {MAX_NODES} values, counting those of aliases"));
        }
        if built.depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        if anchor != 0 {
            self.anchors.insert(anchor, built.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(built),
            None => self.documents.push(built.node),
        }
        Ok(())
    }

    /// A plain scalar cannot hold a `#` after a space, so outside the others that starts a comment.
    fn comments(&self) -> HashMap<usize, (String, bool)> {
        let mut comments = HashMap::new();
        for (at, _) in self.text.match_indices('#') {
            let line = self.line_of(at);
            let before = self.text[self.line_starts[line - 1]..at].trim_start_matches('\u{feff}');
            let literal = self.literals.get(self.literals.partition_point(|one| one.end <= at));
            let starts_comment = (before.is_empty() || before.ends_with([' ', '\t']))
                && !literal.is_some_and(|literal| literal.contains(&at));
            if starts_comment {
                comments.entry(line).or_insert_with(|| {
                    let text = self.text[at + 1..].lines().next().unwrap_or_default();
                    (text.trim().to_owned(), before.trim().is_empty())
                });
            }
        }
        comments
    }

    fn line_of(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset)
    }

    fn fault(&self, error: &ScanError) -> String {
        let line = self.line_of(error.marker().byte_offset().unwrap_or(0));
        // Text pasted from a web page has them, and no editor shows them.
        let hint = match self.text.find('\u{a0}') {
            Some(at) => format!("; line {} has a no-break space", self.line_of(at)),
            None => String::new(),
        };
        if self.text.contains("{{") {
            format!("{TEMPLATE} (line {line} is not YAML)")
        } else {
            format!("line {line} is not YAML: {}{hint}", error.info())
        }
    }
}

/// Of a repeated key the last counts, and a mapping's own key counts before a merged one.
fn mapping(children: Vec<Rc<YamlNode>>) -> Option<YamlNode> {
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    for [key, value] in children.as_chunks::<2>().0.iter().rev() {
        let YamlNode::Scalar(key) = &**key else { return None };
        if key.is_plain && key.text == "<<" {
            let sources = std::iter::once(value).chain(value.items());
            merged.extend(sources.flat_map(|source| source.entries()).cloned());
        } else {
            entries.push((key.clone(), value.clone()));
        }
    }
    entries.append(&mut merged);
    let mut keys = HashSet::new();
    entries.retain(|(key, _)| keys.insert(key.text.clone()));
    Some(YamlNode::Mapping(entries))
}
