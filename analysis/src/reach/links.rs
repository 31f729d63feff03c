//! Putting sets of links into words, and finding what is alike on them.

use indexmap::IndexMap;
use rolewall_policy::plan::LinkClasses;

use super::addresses::AddressAtoms;
use super::atoms::{Set, both};
use super::pairs::{Block, Pairs};
use super::row::Kind;
use super::vocabulary::{NamedSet, Vocabulary, Word};

pub fn vocabulary(classes: &LinkClasses) -> Vocabulary<'_> {
    let globs = classes.by_glob.iter().map(|(glob, set)| NamedSet::new(glob, set.clone()));
    let names = [NamedSet::new("*", classes.set(None))].into_iter().chain(globs);
    Vocabulary::new(names.collect(), |set, most| {
        Some(set.ones().take(most).map(|class| word(classes, class)).collect())
    })
}

/// Spells a class that no glob stands for, as in `eth* and *0 and not eth0`.
fn word(classes: &LinkClasses, class: usize) -> Word {
    let (matching, others): (Vec<_>, Vec<_>) = classes.by_glob.iter().partition(|(_, set)| set[class]);
    let shared = matching.iter().fold(classes.set(None), |shared, (_, set)| both(&shared, set));
    let barred =
        others.iter().filter(|(_, set)| !set.is_disjoint(&shared)).map(|(glob, _)| format!("not {glob}"));
    let parts: Vec<_> = matching.iter().map(|&(glob, _)| glob.clone()).chain(barred).collect();
    Word { text: parts.join(" and "), cost: 2 * parts.len() + 1 }
}

/// The blocks of each kind that `find` gives for a link, each with all the links that have it. `groups` are the
/// links, in sets that are treated alike.
pub fn blocks(
    groups: Vec<Set>,
    find: impl Fn(usize) -> Vec<(Kind, Pairs)>,
    addresses: &AddressAtoms,
) -> Vec<(Kind, Block, Set)> {
    let (is_split, mut blocks) = (groups.len() > 1, Vec::new());
    for (kind, pairs, links) in gather(groups, find) {
        let possible = pairs.blocks().filter(|block| addresses.is_possible(block));
        blocks.extend(possible.map(|block| (kind, block, links.clone())));
    }
    if !is_split {
        return blocks;
    }
    let mut joined = IndexMap::<_, Set>::new();
    blocks
        .into_iter()
        .for_each(|(kind, block, links)| joined.entry((kind, block)).or_default().union_with(&links));
    joined.into_iter().map(|((kind, block), links)| (kind, block, links)).collect()
}

/// What holds on every link is given once, and is left out of the rest.
fn gather(groups: Vec<Set>, find: impl Fn(usize) -> Vec<(Kind, Pairs)>) -> Vec<(Kind, Pairs, Set)> {
    let found = |links: &Set| links.minimum().map(&find).unwrap_or_default();
    if let [all] = &groups[..] {
        return found(all).into_iter().map(|(kind, pairs)| (kind, pairs, all.clone())).collect();
    }
    let mut by_kind = IndexMap::<_, Vec<_>>::new();
    for links in &groups {
        found(links)
            .into_iter()
            .for_each(|(kind, pairs)| by_kind.entry(kind).or_default().push((pairs, links)));
    }
    let (all, mut gathered) = (groups.iter().fold(Set::new(), |all, links| &all | links), Vec::new());
    for (kind, parts) in by_kind {
        let each = parts.iter().map(|(pairs, _)| pairs.clone()).filter(|_| parts.len() == groups.len());
        let common = each.reduce(|common, pairs| common.within(&pairs)).unwrap_or_default();
        gathered.push((kind, common.clone(), all.clone()));
        gathered
            .extend(parts.into_iter().map(|(pairs, links)| (kind, pairs.without(&common), links.clone())));
    }
    gathered
}
