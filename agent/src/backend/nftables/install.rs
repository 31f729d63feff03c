//! Writing what the table lacks of a section.

use std::io;

use nftnl::{Batch, MsgType};
use rolewall_datapath::layout::Counter;

use super::ffi::{self, Declaration, Elements};
use super::section::Section;
use super::syntax::{Chain, Name, Set};
use super::table::{Contents, Table};

/// A transaction is held in memory several times over, here and in the kernel.
const MOST_ELEMENTS_IN_A_STEP: usize = 50_000;

impl Contents {
    fn chains_to_write<'a>(&self, section: &'a Section) -> Vec<&'a Chain> {
        let chains = section.chains.iter().zip(section.digests());
        chains.filter(|(_, digest)| !self.intact.contains(digest)).map(|(chain, _)| chain).collect()
    }

    fn sets_to_add<'a>(&self, section: &'a Section) -> impl Iterator<Item = &'a (Name, Set)> {
        section.sets.iter().chain(&section.lasting_sets).filter(|(name, _)| !self.sets.contains(name))
    }

    fn note(&mut self, section: &Section) {
        let chains = section.chains.iter().map(|chain| &chain.name);
        self.chains.extend(chains.chain(&section.awaited_chains).cloned());
        self.sets.extend(section.sets.iter().chain(&section.lasting_sets).map(|(name, _)| name.clone()));
        self.counters.extend(section.counters.iter().cloned());
        self.intact.extend(section.digests());
    }
}

impl Table {
    /// Adds what is missing of `section`, and replaces the rules of its chains, in one transaction.
    /// It also empties the `retired` chains. A new counter starts at `last_count`.
    pub fn installation(
        &self,
        section: &Section,
        present: &Contents,
        retired: &[Name],
        last_count: impl Fn(&str) -> Counter,
    ) -> Batch {
        let chains = present.chains_to_write(section);
        let mut batch = self.declarations(section, &chains, present, last_count);
        retired.iter().for_each(|chain| batch.add(&nftnl::Rule::new(&self.chain(chain)), MsgType::Del));
        present.sets_to_add(section).for_each(|set| add_set(&mut batch, set));
        self.add_rules(&mut batch, &chains);
        batch
    }

    /// Commits the same, in several transactions if its sets are large, and adds it to `present`.
    pub fn install(
        &self,
        section: &Section,
        present: &mut Contents,
        last_count: impl Fn(&str) -> Counter,
    ) -> io::Result<()> {
        let chains = present.chains_to_write(section);
        let (mut batch, mut elements) = (self.declarations(section, &chains, present, last_count), 0);
        for set in present.sets_to_add(section) {
            add_set(&mut batch, set);
            elements += set.1.elements.len();
            if elements > MOST_ELEMENTS_IN_A_STEP {
                self.commit(std::mem::take(&mut batch))?;
                elements = 0;
            }
        }
        self.add_rules(&mut batch, &chains);
        self.commit(batch)?;
        present.note(section);
        Ok(())
    }

    /// Makes the table and the counters, and makes or empties `chains`.
    fn declarations(
        &self,
        section: &Section,
        chains: &[&Chain],
        present: &Contents,
        last_count: impl Fn(&str) -> Counter,
    ) -> Batch {
        let mut batch = Batch::new();
        batch.add(&self.table, MsgType::Add);
        for counter in section.counters.difference(&present.counters) {
            batch.add(&ffi::Counter(counter, Some(last_count(counter))), MsgType::Add);
        }
        for chain in section.awaited_chains.difference(&present.chains) {
            batch.add(&self.chain(chain), MsgType::Add);
        }
        for definition in chains {
            let mut chain = self.chain(&definition.name);
            if present.chains.contains(&definition.name) {
                batch.add(&nftnl::Rule::new(&chain), MsgType::Del);
                if present.base_chains.contains(&definition.name) {
                    chain.set_policy(nftnl::Policy::Accept);
                    batch.add(&chain, MsgType::Add);
                }
                continue;
            }
            if let Some((hook, priority)) = definition.hook {
                chain.set_hook(hook, priority);
                chain.set_type(nftnl::ChainType::Filter);
            }
            batch.add(&chain, MsgType::Add);
        }
        batch
    }

    fn add_rules(&self, batch: &mut Batch, chains: &[&Chain]) {
        for definition in chains {
            let chain = self.chain(&definition.name);
            for expressions in &definition.rules {
                let mut rule = nftnl::Rule::new(&chain);
                expressions.0.iter().for_each(|expression| rule.add_expr(expression));
                batch.add(&rule, MsgType::Add);
            }
        }
    }
}

fn add_set(batch: &mut Batch, (name, set): &(Name, Set)) {
    batch.add(&Declaration(name, Some(set)), MsgType::Add);
    batch.add_iter(Elements::messages(name, &set.elements), MsgType::Add);
}
