//! Counting how much the policies hold once their aliases are expanded.
//!
//! One byte of YAML can become hundreds in memory, so this is counted before anything is built.

use std::collections::HashMap;
use std::ops::{Add, Sub};

use serde_saphyr::granit_parser::{Event, Parser};

use crate::diagnostic::{Diagnostic, Place, Source};
use crate::limits::{
    MAX_ANCHORS, MAX_DEPTH, MAX_KEYS, MAX_MAPPINGS, MAX_MERGED_KEYS, MAX_POLICY_BYTES, MAX_VALUES,
};

#[derive(Clone, Copy, Default)]
pub struct ExpandedSize {
    /// Scalars, lists and mappings.
    values: usize,
    keys: usize,
    /// The mappings that are not empty.
    mappings: usize,
    documents: usize,
    merged_keys: usize,
    bytes: usize,
}

/// A value whose start has been read, but not yet its end.
struct Open {
    before: ExpandedSize,
    anchor: usize,
    is_mapping: bool,
    children: usize,
    /// Whether the mapping's latest key may be the merge key `<<`.
    merges: bool,
}

impl ExpandedSize {
    /// Adds what `source` holds, up to its first syntax error. The YAML reader reports that error later.
    pub fn admit(&mut self, source: &Source) -> Result<(), Diagnostic> {
        let (mut open, mut anchors) = (Vec::new(), HashMap::new());
        for (event, span) in
            Parser::new_from_str(source.text.trim_start_matches('\u{feff}')).map_while(Result::ok)
        {
            let fault = self.count(&event, &mut open, &mut anchors).err().map(String::from);
            if let Some(fault) = fault.or_else(|| self.excess(!anchors.is_empty())) {
                let (line, column) = (span.start.line() as u64, span.start.col() as u64 + 1);
                return Err(Diagnostic { line, column, ..Place::start_of(&source.name).error(fault) });
            }
            // The YAML reader refuses the text at this same point, so the rest need not be counted.
            if open.len() > MAX_DEPTH || anchors.len() > MAX_ANCHORS {
                break;
            }
        }
        Ok(())
    }

    fn count(
        &mut self,
        event: &Event<'_>,
        open: &mut Vec<Open>,
        anchors: &mut HashMap<usize, Self>,
    ) -> Result<(), &'static str> {
        let begin =
            |before, anchor, is_mapping| Open { before, anchor, is_mapping, children: 0, merges: false };
        let ended = match *event {
            Event::DocumentStart(..) => {
                self.documents += 1;
                None
            }
            Event::Scalar(ref text, _, anchor, _) => {
                let scalar = begin(*self, anchor, false);
                self.values += 1;
                self.bytes += text.len();
                Some(scalar)
            }
            Event::Alias(anchor) => {
                let alias = begin(*self, 0, false);
                *self = self.combine(anchors.get(&anchor).copied().unwrap_or_default(), usize::add);
                Some(alias)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                open.push(begin(*self, anchor, matches!(event, Event::MappingStart(..))));
                self.values += 1;
                None
            }
            Event::SequenceEnd | Event::MappingEnd => open.pop(),
            _ => None,
        };
        let Some(Open { before, anchor, .. }) = ended else { return Ok(()) };
        let value = self.combine(before, usize::sub);
        if anchor != 0 {
            anchors.insert(anchor, value);
        }
        let Some(parent) = open.last_mut().filter(|parent| parent.is_mapping) else { return Ok(()) };
        if parent.children % 2 == 1 {
            self.merged_keys += if parent.merges { value.keys } else { 0 };
        } else if value.values > 1 {
            return Err("a list or a mapping cannot be a key; put it in quotes, or fill in the template");
        } else {
            self.keys += 1;
            self.mappings += usize::from(parent.children == 0);
            parent.merges = matches!(event, Event::Scalar(key, _, _, tag) if key == "<<" || tag.is_some());
        }
        parent.children += 1;
        Ok(())
    }

    fn excess(&self, has_anchors: bool) -> Option<String> {
        let limits = [
            (self.values, MAX_VALUES, "YAML values"),
            (self.keys, MAX_KEYS, "names and other keys"),
            (self.mappings, MAX_MAPPINGS, "rules, roles and other mappings"),
            (self.documents, MAX_MAPPINGS, "YAML documents"),
            (self.merged_keys, MAX_MERGED_KEYS, "keys merged with <<"),
            (self.bytes, MAX_POLICY_BYTES, "bytes of text"),
        ];
        let (_, limit, what) = limits.into_iter().find(|(count, limit, _)| count > limit)?;
        let how = if has_anchors { "with their aliases expanded, " } else { "" };
        Some(format!("{how}the policies are past the limit of {limit} {what}; remove some"))
    }

    fn combine(self, other: Self, by: fn(usize, usize) -> usize) -> Self {
        Self {
            values: by(self.values, other.values),
            keys: by(self.keys, other.keys),
            mappings: by(self.mappings, other.mappings),
            documents: by(self.documents, other.documents),
            merged_keys: by(self.merged_keys, other.merged_keys),
            bytes: by(self.bytes, other.bytes),
        }
    }
}
