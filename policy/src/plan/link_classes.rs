//! All the names that a link can have, in classes that no glob tells apart.

use std::collections::{BTreeSet, HashSet, VecDeque};

use fixedbitset::FixedBitSet;
use indexmap::IndexMap;

use crate::net::{IndexSet, LinkGlobs, LinkName, MAX_LINK_NAME, NamePattern};
use crate::resolve::Rule;

/// Globs such as `*a*` can double the classes with each one. After this many looks at a pattern the search ends, and
/// some names that match several globs at once may lack a class.
const EFFORT: usize = 1 << 20;

pub struct LinkClasses {
    /// A name of each class. The first is `None`, for the names that match no glob.
    pub examples: Vec<Option<LinkName>>,
    /// The classes of each glob.
    pub by_glob: IndexMap<String, FixedBitSet>,
}

/// What the first bytes of a name have decided.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Progress {
    length: usize,
    /// The globs that match whatever follows.
    matched: BTreeSet<usize>,
    /// The patterns of the other globs that may still match.
    alive: Vec<usize>,
}

impl LinkClasses {
    pub fn of_rules<'a>(rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        Self::new(rules.into_iter().filter_map(|rule| rule.interfaces.as_deref()))
    }

    pub fn new<'a>(lists: impl IntoIterator<Item = &'a LinkGlobs>) -> Self {
        let globs: IndexSet<_> = lists.into_iter().flat_map(|list| &list.globs).collect();
        let mut patterns = Vec::new();
        for (index, glob) in globs.iter().enumerate() {
            let mut alone = LinkGlobs::default();
            if alone.add(glob).is_ok() {
                patterns.extend(alone.patterns.into_iter().map(|pattern| (index, pattern)));
            }
        }
        let classes = search(&patterns);
        let mut by_glob: IndexMap<_, _> =
            globs.into_iter().map(|glob| (glob.clone(), FixedBitSet::with_capacity(classes.len()))).collect();
        for (class, globs) in classes.keys().enumerate() {
            globs.iter().for_each(|&glob| by_glob[glob].insert(class));
        }
        Self { examples: classes.into_values().collect(), by_glob }
    }

    /// The classes that `globs` match, which must be among those that made the classes. `None` is every link.
    pub fn set(&self, globs: Option<&LinkGlobs>) -> FixedBitSet {
        let mut set = FixedBitSet::with_capacity(self.examples.len());
        match globs {
            Some(LinkGlobs { globs, .. }) => {
                globs.iter().filter_map(|glob| self.by_glob.get(glob)).for_each(|some| set.union_with(some));
            }
            None => set.insert_range(..),
        }
        set
    }
}

/// Finds a name for each set of globs that can match together. Each pattern comes with its glob's number.
fn search(patterns: &[(usize, NamePattern)]) -> IndexMap<BTreeSet<usize>, Option<LinkName>> {
    let mut classes = IndexMap::from([(BTreeSet::new(), None)]);
    let mut note = |bytes: &[u8], globs: BTreeSet<usize>| {
        if let Some(name) = str::from_utf8(bytes).ok().and_then(|name| LinkName::from(name).ok()) {
            classes.entry(globs).or_insert(Some(name));
        }
    };
    let start = Progress { alive: (0..patterns.len()).collect(), ..Progress::default() };
    let (mut queue, mut seen, mut effort) = (VecDeque::from([(Vec::new(), start)]), HashSet::new(), 0);
    while effort < EFFORT
        && let Some((start, progress)) = queue.pop_front()
    {
        let named: BTreeSet<_> =
            progress.alive.iter().filter_map(|&at| *patterns[at].1.bytes.get(progress.length)?).collect();
        let other = (b'0'..=b'~').find(|byte| !named.contains(byte));
        for byte in other.into_iter().chain(named) {
            effort += progress.alive.len();
            let (name, next) = ([&start[..], &[byte]].concat(), progress.after(byte, patterns));
            let ended =
                next.alive.iter().map(|&at| &patterns[at]).filter(|(_, it)| it.bytes.len() == next.length);
            note(&name, ended.map(|&(glob, _)| glob).chain(next.matched.iter().copied()).collect());
            if !next.alive.is_empty() && next.length < MAX_LINK_NAME && seen.insert(next.clone()) {
                queue.push_back((name, next));
            }
        }
    }
    // Even a search that is cut short gives each glob a class.
    for same_glob in patterns.chunk_by(|one, next| one.0 == next.0).filter(|_| !queue.is_empty()) {
        let name: Vec<_> = same_glob[0].1.bytes.iter().map(|byte| byte.unwrap_or(b'0')).collect();
        let text = String::from_utf8_lossy(&name);
        note(&name, patterns.iter().filter(|(_, it)| it.matches(&text)).map(|&(glob, _)| glob).collect());
    }
    classes
}

impl Progress {
    fn after(&self, byte: u8, patterns: &[(usize, NamePattern)]) -> Self {
        let mut next = Self { length: self.length + 1, matched: self.matched.clone(), alive: Vec::new() };
        for &at in &self.alive {
            let (glob, pattern) = &patterns[at];
            if pattern.bytes.get(self.length).is_some_and(|wanted| wanted.is_none_or(|it| it == byte)) {
                next.alive.push(at);
                next.matched
                    .extend((pattern.is_prefix && pattern.bytes.len() == next.length).then_some(glob));
            }
        }
        next.alive.retain(|&at| !next.matched.contains(&patterns[at].0));
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lists(globs: &[impl AsRef<str>]) -> Vec<LinkGlobs> {
        let list = |glob: &str| {
            let mut list = LinkGlobs::default();
            list.add(glob).unwrap();
            list
        };
        globs.iter().map(|glob| list(glob.as_ref())).collect()
    }

    #[test]
    fn each_name_has_one_class_and_each_class_a_name() {
        let lists = lists(&["ab", "a*", "*b", "?a?", "[!a]a*", "*c*"]);
        let classes = LinkClasses::new(&lists);
        let globs_of = |name: &str| lists.iter().map(|list| list.matches(name)).collect::<Vec<_>>();
        let (mut names, mut expected) = (vec![String::new()], BTreeSet::new());
        for _ in 0..5 {
            names = names.iter().flat_map(|name| "abcd".chars().map(move |c| format!("{name}{c}"))).collect();
            expected.extend(names.iter().map(|name| globs_of(name)));
        }
        for (class, example) in classes.examples.iter().enumerate() {
            let globs: Vec<_> = lists.iter().map(|list| classes.set(Some(list))[class]).collect();
            assert_eq!(globs, globs_of(example.as_deref().unwrap_or("d")));
            assert!(expected.remove(&globs), "{example:?}");
        }
        assert_eq!(expected, BTreeSet::new());
    }

    #[test]
    fn globs_that_overlap_in_every_way_each_keep_a_class() {
        let globs: Vec<_> = ('a'..='z').map(|c| format!("*{c}*")).chain(["fifteen-bytes-0".into()]).collect();
        assert!(LinkClasses::new(&lists(&globs)).by_glob.values().all(|classes| !classes.is_clear()));
    }
}
