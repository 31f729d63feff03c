//! Sets of pairs of a source and a destination, whatever their families.

use indexmap::IndexMap;

use super::atoms::{Set, both, without};

/// Every source in `from`, with every destination in `to`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Block {
    pub from: Set,
    pub to: Set,
}

/// A set of pairs, held as blocks. No destination is in two blocks, and no block is empty.
#[derive(Clone, Default)]
pub struct Pairs(Vec<Block>);

impl Pairs {
    pub fn add(&mut self, block: &Block) {
        let mut to = block.to.clone();
        self.0.iter().for_each(|known| to.difference_with(&known.to));
        self.change(&block.to, |from| !block.from.is_subset(from), |from| from.union_with(&block.from));
        if !to.is_clear() && !block.from.is_clear() {
            self.0.push(Block { from: block.from.clone(), to });
        }
    }

    pub fn remove(&mut self, block: &Block) {
        self.change(
            &block.to,
            |from| !block.from.is_disjoint(from),
            |from| from.difference_with(&block.from),
        );
        self.0.retain(|known| !known.from.is_clear());
    }

    pub fn with(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|block| self.add(block));
        self
    }

    pub fn without(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|block| self.remove(block));
        self
    }

    pub fn within(self, other: &Self) -> Self {
        let outside = self.clone().without(other);
        self.without(&outside)
    }

    /// One block for each distinct set of sources, so that equal sets give equal blocks.
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        let mut by_source = IndexMap::<Set, Set>::new();
        for Block { from, to } in self.0 {
            by_source.entry(from).or_default().union_with(&to);
        }
        by_source.into_iter().map(|(from, to)| Block { from, to })
    }

    /// Edits the sources of the destinations in `to`. A block is split only if the edit `matters` to it.
    fn change(&mut self, to: &Set, matters: impl Fn(&Set) -> bool, edit: impl Fn(&mut Set)) {
        let mut untouched = Vec::new();
        for known in self.0.iter_mut().filter(|known| !known.to.is_disjoint(to) && matters(&known.from)) {
            if !known.to.is_subset(to) {
                untouched.push(Block { from: known.from.clone(), to: without(&known.to, to) });
                known.to = both(&known.to, to);
            }
            edit(&mut known.from);
        }
        self.0.append(&mut untouched);
    }
}
