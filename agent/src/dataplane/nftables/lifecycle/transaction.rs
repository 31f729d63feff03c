//! Writing what the table lacks of a section.

use std::io;

use nftnl::{Batch, MsgType};

use super::counters::CounterReader;
use crate::dataplane::nftables::expressions::Chain;
use crate::dataplane::nftables::ruleset::Ruleset;
use crate::dataplane::nftables::transport::{Contents, Declaration, Elements, Table, ffi};

/// A transaction is held in memory several times over, here and in the kernel.
const MAX_ELEMENTS_IN_A_STEP: usize = 50_000;

/// Changes that are not committed yet.
pub struct Transaction<'a> {
    table: &'a Table,
    batch: Batch,
    /// What the table will then hold.
    contents: &'a mut Contents,
}

impl<'a> Transaction<'a> {
    pub fn new(table: &'a Table, contents: &'a mut Contents) -> Self {
        Self { table, batch: table.new_batch(), contents }
    }

    /// Makes the missing counters, chains and sets, which changes no verdict. So large sets are committed
    /// on the way. A new counter starts at its last reading.
    pub fn declare(&mut self, ruleset: &Ruleset, reader: &CounterReader) -> io::Result<()> {
        for name in ruleset.counters.iter().filter(|&name| self.contents.counters.insert(name.clone())) {
            self.batch.add(&ffi::Counter(name, Some(reader.last_count(name))), MsgType::Add);
        }
        let chains = ruleset.chains.iter().map(|chain| (&chain.name, chain.hook));
        for (name, hook) in chains.chain(ruleset.awaited_chains.iter().map(|name| (name, None))) {
            if self.contents.chains.insert(name.clone()) {
                let mut chain = self.table.chain(name);
                if let Some((hook, priority)) = hook {
                    chain.set_hook(hook, priority);
                    chain.set_type(nftnl::ChainType::Filter);
                }
                self.batch.add(&chain, MsgType::Add);
            }
        }
        let mut elements = 0;
        for (name, set) in ruleset.sets.iter().chain(&ruleset.lasting_sets) {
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

    /// Replaces the rules of each chain that is not known to hold them already.
    pub fn write_rules(&mut self, ruleset: &Ruleset) {
        for (Chain { name, rules, .. }, digest) in ruleset.chains.iter().zip(ruleset.digests()) {
            if !self.contents.intact.insert(digest) {
                continue;
            }
            self.empty_chain(name);
            let mut chain = self.table.chain(name);
            if self.contents.base_chains.contains(name) {
                chain.set_policy(nftnl::Policy::Accept);
                self.batch.add(&chain, MsgType::Add);
            }
            for expressions in rules {
                let mut rule = nftnl::Rule::new(&chain);
                expressions.0.iter().for_each(|expression| rule.add_expr(expression));
                self.batch.add(&rule, MsgType::Add);
            }
        }
    }

    pub fn empty_chain(&mut self, name: &str) {
        self.batch.add(&nftnl::Rule::new(&self.table.chain(name)), MsgType::Del);
    }

    pub fn commit(&mut self) -> io::Result<()> {
        self.table.commit(std::mem::replace(&mut self.batch, self.table.new_batch()))
    }

    /// Says whether the kernel would take it, and changes nothing.
    pub fn dry_run(self) -> io::Result<()> {
        self.table.dry_run(self.batch)
    }
}
