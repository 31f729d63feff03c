//! Writing to the table what it lacks of a ruleset.

use std::io;

use nftnl::{Batch, MsgType};

use super::counters::CounterReader;
use crate::dataplane::nftables::expressions::{Chain, Element, Name, NftRule, Set, SetKind, Value};
use crate::dataplane::nftables::ruleset::{Keys, Ruleset};
use crate::dataplane::nftables::transport::{Contents, Declaration, Elements, Table, ffi};

/// Sets are committed in steps, because a transaction is held in memory several times over, here and in the
/// kernel.
const MAX_ELEMENTS_IN_A_STEP: usize = 50_000;

/// Changes that are not committed yet.
pub struct Transaction<'a> {
    table: &'a Table,
    batch: Batch,
    /// What the table will hold once the batch is committed.
    contents: &'a mut Contents,
}

impl<'a> Transaction<'a> {
    pub fn new(table: &'a Table, contents: &'a mut Contents) -> Self {
        Self { table, batch: table.new_batch(), contents }
    }

    /// Makes the missing counters, chains and sets. That changes no verdict, so large sets are committed on
    /// the way. A new counter starts at its last reading.
    pub fn declare(&mut self, ruleset: &Ruleset, reader: &CounterReader) -> io::Result<()> {
        for name in ruleset.counters.iter().filter(|&name| self.contents.counters.insert(name.clone())) {
            self.batch.add(&ffi::Counter(name, Some(reader.last_count(name))), MsgType::Add);
        }
        let chains = ruleset.chains.iter().map(|chain| (&chain.name, chain.hook));
        for (name, hook) in chains.chain(ruleset.awaited_chains.iter().map(|name| (name, None))) {
            if self.contents.chains.insert(name.clone()) {
                self.add_chain(name, hook);
            }
        }
        ruleset.lasting_sets.iter().for_each(|(name, set)| self.choose_alias(name, set));
        let mut elements = 0;
        for (name, set) in ruleset.sets.iter().chain(&ruleset.lasting_sets) {
            let name = &self.contents.name_of_set(name).clone();
            if self.contents.sets.insert(name.clone()) {
                self.batch.add(&Declaration(name, Some(set)), MsgType::Add);
                self.batch.add_iter(Elements::messages(name, &set.elements), MsgType::Add);
                elements += set.elements.len();
            }
            if elements > MAX_ELEMENTS_IN_A_STEP {
                self.commit()?;
                elements = 0;
            }
        }
        Ok(())
    }

    fn add_chain(&mut self, name: &str, hook: Option<(nftnl::Hook, nftnl::Priority)>) {
        let mut chain = self.table.chain(name);
        if let Some((hook, priority)) = hook {
            chain.set_hook(hook, priority);
            chain.set_type(nftnl::ChainType::Filter);
        }
        self.batch.add(&chain, MsgType::Add);
    }

    /// Older kernels cannot resize a set, and none deletes one that the rules in force use. So where another
    /// release has left a set of another size, the new one gets its size as a suffix.
    fn choose_alias(&mut self, name: &Name, set: &Set) {
        let SetKind::Dynamic { capacity } = set.kind else { return };
        let alias = Name::from(format!("{name}_{capacity}"));
        let has_alias = self.contents.sets.contains(&alias);
        if has_alias || self.contents.set_sizes.get(name).is_some_and(|&size| size != capacity) {
            self.contents.set_aliases.insert(name.clone(), alias);
        }
    }

    /// Replaces the rules of each chain that is not known to hold them already.
    pub fn write_rules(&mut self, ruleset: &Ruleset) {
        for (Chain { name, hook, rules }, digest) in ruleset.chains.iter().zip(ruleset.digests()) {
            if !self.contents.intact.insert(digest) {
                continue;
            }
            self.empty_chain(name);
            let mut chain = self.table.chain(name);
            let place = hook.map(|(hook, priority)| (hook as u32, priority));
            match self.contents.base_chains.get(name) {
                // The kernel cannot move a base chain, but it can delete and make it in one transaction.
                Some(&present) if Some(present) != place => {
                    self.batch.add(&chain, MsgType::Del);
                    self.add_chain(name, *hook);
                }
                Some(_) => {
                    chain.set_policy(nftnl::Policy::Accept);
                    self.batch.add(&chain, MsgType::Add);
                }
                None => {}
            }
            for NftRule(expressions) in rules {
                let mut rule = nftnl::Rule::new(&chain);
                for expression in expressions {
                    rule.add_expr(&expression.clone().with_set(|set| self.contents.name_of_set(set).clone()));
                }
                self.batch.add(&rule, MsgType::Add);
            }
        }
    }

    pub fn empty_chain(&mut self, name: &str) {
        self.batch.add(&nftnl::Rule::new(&self.table.chain(name)), MsgType::Del);
    }

    pub fn delete_chain(&mut self, name: &str) {
        self.empty_chain(name);
        self.batch.add(&self.table.chain(name), MsgType::Del);
    }

    /// Touches only the keys that differ. On older kernels, a packet can miss a key that is deleted and added again.
    pub fn change_keys(&mut self, old: &Keys, new: &Keys) {
        for ((set, old), new) in old.iter().zip(new.values()) {
            for (keys, action) in [(old - new, MsgType::Del), (new - old, MsgType::Add)] {
                let elements =
                    Vec::from_iter(keys.into_iter().map(|key| Element { key, value: Value::None }));
                self.batch.add_iter(Elements::messages(set, &elements), action);
            }
        }
    }

    pub fn commit(&mut self) -> io::Result<()> {
        self.table.commit(std::mem::replace(&mut self.batch, self.table.new_batch()))
    }

    /// Says whether the kernel would take the transaction, and changes nothing.
    pub fn dry_run(self) -> io::Result<()> {
        self.table.dry_run(self.batch)
    }
}
