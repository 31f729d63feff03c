//! Reading and changing our table in the kernel.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use netlink_packet_core::{DefaultNla, Emitable, NlasIterator};
use nftnl::{Batch, MsgType, ProtoFamily};
use rolewall_datapath::layout::Counter;

use super::ffi::{self, Declaration, Elements, TABLE, c_string};
use crate::dataplane::nftables::expressions::{Element, Name};
use crate::host::{Netlink, unless_missing};

/// Attribute numbers from `linux/netfilter/nf_tables.h`. The table is attribute 1 in every message.
const TABLE_ATTRIBUTE: u16 = 1;
const NFTA_GEN_ID: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_DESC: u16 = 9;
const NFTA_SET_DESC_SIZE: u16 = 1;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_OBJ_NAME: u16 = 2;
const NFTA_OBJ_DATA: u16 = 4;
const NFTA_COUNTER_BYTES: u16 = 1;
const NFTA_COUNTER_PACKETS: u16 = 2;
const NFT_TABLE_F_OWNER: u32 = 2;
const NFT_TABLE_F_PERSIST: u32 = 4;
/// The header of each request (`nfgenmsg`): family, version and resource id.
const GENERIC_HEADER: [u8; 4] = [libc::NFPROTO_INET as u8, 0, 0, 0];

/// The names of what the table holds.
#[derive(Clone, Default)]
pub struct Contents {
    pub chains: HashSet<Name>,
    /// The hook's number and the priority of each chain that is on a hook.
    pub base_chains: HashMap<Name, (u32, i32)>,
    pub sets: HashSet<Name>,
    /// The size of each set that has one.
    pub set_sizes: HashMap<Name, u32>,
    /// The sets that stand in for those of another size, by the names that rules use.
    pub set_aliases: HashMap<Name, Name>,
    pub counters: HashSet<Name>,
    /// The digests of the chains that need no writing.
    pub intact: HashSet<u128>,
}

impl Contents {
    /// What the kernel calls the set that rules call `name`.
    pub fn name_of_set<'a>(&'a self, name: &'a Name) -> &'a Name {
        self.set_aliases.get(name).unwrap_or(name)
    }
}

pub struct Table {
    netlink: Netlink,
    table: nftnl::Table,
    /// The flags that each batch gives the table.
    flags: u32,
}

impl Table {
    pub fn open() -> io::Result<Self> {
        let table = nftnl::Table::new(c_string(TABLE), ProtoFamily::Inet);
        Ok(Self { netlink: Netlink::open(libc::NETLINK_NETFILTER)?, table, flags: 0 })
    }

    /// Chooses the flags for the changes that follow. While this socket owns the table, the kernel refuses changes
    /// from any other, and `nft flush ruleset` passes it over. Only a table that was made with `persist`, which
    /// Linux 6.9 brought, outlasts its owner and can get a new one.
    pub fn choose_flags(&mut self, wants_to_own: bool) -> io::Result<()> {
        let owned = NFT_TABLE_F_PERSIST | NFT_TABLE_F_OWNER;
        self.flags = match self.present_flags()? {
            Some(flags) if flags & NFT_TABLE_F_PERSIST == 0 => 0,
            Some(_) if wants_to_own => owned,
            Some(_) => NFT_TABLE_F_PERSIST,
            _ if wants_to_own && self.dry_run(batch_with_table(owned)).is_ok() => owned,
            _ => 0,
        };
        Ok(())
    }

    fn present_flags(&self) -> io::Result<Option<u32>> {
        Ok(self.dump_with(libc::NFT_MSG_GETTABLE, &[], |table| number(table, NFTA_TABLE_FLAGS))?.pop())
    }

    pub fn has_another_owner(&self) -> bool {
        !self.is_owned() && matches!(self.present_flags(), Ok(Some(flags)) if flags & NFT_TABLE_F_OWNER != 0)
    }

    pub fn is_owned(&self) -> bool {
        self.flags & NFT_TABLE_F_OWNER != 0
    }

    /// Reads what the table holds, but leaves out the counters, which are many.
    pub fn contents(&self) -> io::Result<Contents> {
        let (chains, sets) = (self.dump(libc::NFT_MSG_GETCHAIN, &[])?, self.dump(libc::NFT_MSG_GETSET, &[])?);
        let base_chain = |chain: &Vec<u8>| {
            let hook = attribute(chain, NFTA_CHAIN_HOOK)?;
            let place = (number(hook, NFTA_HOOK_HOOKNUM)?, number(hook, NFTA_HOOK_PRIORITY)?.cast_signed());
            Some((name(chain, NFTA_CHAIN_NAME)?, place))
        };
        let set_size = |set: &Vec<u8>| {
            Some((name(set, NFTA_SET_NAME)?, number(attribute(set, NFTA_SET_DESC)?, NFTA_SET_DESC_SIZE)?))
        };
        Ok(Contents {
            chains: chains.iter().filter_map(|chain| name(chain, NFTA_CHAIN_NAME)).collect(),
            base_chains: chains.iter().filter_map(base_chain).collect(),
            set_sizes: sets.iter().filter_map(set_size).collect(),
            sets: sets.iter().filter_map(|set| name(set, NFTA_SET_NAME)).collect(),
            ..Contents::default()
        })
    }

    /// Returns what `read` makes of each counter's name and count.
    pub fn counters<T>(&self, read: impl Fn(&str, Counter) -> T) -> io::Result<Vec<T>> {
        self.dump_with(libc::NFT_MSG_GETOBJ, &[], |object| {
            let data = attribute(object, NFTA_OBJ_DATA)?;
            let number = |kind| Some(u64::from_be_bytes(attribute(data, kind)?.try_into().ok()?));
            let counter =
                Counter { packets: number(NFTA_COUNTER_PACKETS)?, bytes: number(NFTA_COUNTER_BYTES)? };
            Some(read(text(object, NFTA_OBJ_NAME)?, counter))
        })
    }

    /// Returns what `read` makes of each key in a set.
    pub fn keys_in<T>(&self, set: &str, read: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        let keys = self.dump_with(libc::NFT_MSG_GETSETELEM, &[(NFTA_SET_ELEM_LIST_SET, set)], |message| {
            let elements =
                NlasIterator::new(attribute(message, NFTA_SET_ELEM_LIST_ELEMENTS)?).map_while(Result::ok);
            let key =
                |element: &[u8]| read(attribute(attribute(element, NFTA_SET_ELEM_KEY)?, NFTA_DATA_VALUE)?);
            Some(elements.filter_map(|element| key(element.value())).collect::<Vec<_>>())
        });
        Ok(keys?.into_iter().flatten().collect())
    }

    pub fn counter_names(&self) -> io::Result<HashSet<Name>> {
        Ok(self.counters(|name, _| name.into())?.into_iter().collect())
    }

    /// Returns the kernel's generation number, which changes with each commit to any table.
    pub fn ruleset_version(&self) -> io::Result<u32> {
        let answer = self.netlink.ask(message_type(libc::NFT_MSG_GETGEN), &GENERIC_HEADER)?;
        let version =
            answer.get(GENERIC_HEADER.len()..).and_then(|attributes| number(attributes, NFTA_GEN_ID));
        Ok(version.ok_or(io::ErrorKind::InvalidData)?)
    }

    /// Returns how many rules each of `chains` has, and a digest of all that decides what they do.
    pub fn inspect(&self, chains: &[Name]) -> io::Result<(Vec<usize>, u64)> {
        let (mut lengths, mut digest) = (vec![0; chains.len()], DefaultHasher::new());
        let places: HashMap<_, _> = chains.iter().zip(0..).collect();
        let place = |object: &[u8], kind| places.get(&name(object, kind)?).copied();
        for rule in self.dump(libc::NFT_MSG_GETRULE, &[])? {
            if let Some(chain) = place(&rule, NFTA_RULE_CHAIN) {
                lengths[chain] += 1;
                rule.hash(&mut digest);
            }
        }
        for chain in self
            .dump(libc::NFT_MSG_GETCHAIN, &[])?
            .iter()
            .filter(|chain| place(chain, NFTA_CHAIN_NAME).is_some())
        {
            attribute(chain, NFTA_CHAIN_POLICY).hash(&mut digest);
        }
        for table in self.dump(libc::NFT_MSG_GETTABLE, &[])? {
            attribute(&table, NFTA_TABLE_FLAGS).hash(&mut digest);
        }
        Ok((lengths, digest.finish()))
    }

    pub fn has_rules_in(&self, chain: &str) -> io::Result<bool> {
        Ok(!self.dump(libc::NFT_MSG_GETRULE, &[(NFTA_RULE_CHAIN, chain)])?.is_empty())
    }

    pub fn add_elements(&self, set: &str, elements: &[Element]) -> io::Result<()> {
        let mut batch = Batch::new();
        batch.add_iter(Elements::messages(set, elements), MsgType::Add);
        self.commit(batch)
    }

    /// Deletes `unused` in three transactions, because older kernels only let go of what a rule or a map
    /// refers to once its own deletion is committed.
    pub fn delete(&self, unused: &Contents) -> io::Result<()> {
        let chains: Vec<_> = unused.chains.iter().map(|name| self.chain(name)).collect();
        let [mut rules, mut sets, mut rest] = [Batch::new(), Batch::new(), Batch::new()];
        rules.add_iter(chains.iter().map(nftnl::Rule::new), MsgType::Del);
        sets.add_iter(unused.sets.iter().map(|name| Declaration(name, None)), MsgType::Del);
        chains.iter().for_each(|chain| rest.add(chain, MsgType::Del));
        rest.add_iter(unused.counters.iter().map(|name| ffi::Counter(name, None)), MsgType::Del);
        [rules, sets, rest].into_iter().try_for_each(|batch| self.commit(batch))
    }

    pub fn remove(&mut self) -> io::Result<()> {
        self.choose_flags(self.is_owned())?;
        let mut batch = self.new_batch();
        batch.add(&self.table, MsgType::Del);
        self.commit(batch)
    }

    /// Starts a batch that first makes the table, if there is none.
    pub fn new_batch(&self) -> Batch {
        batch_with_table(self.flags)
    }

    pub fn chain(&self, name: &str) -> nftnl::Chain<'_> {
        nftnl::Chain::new(c_string(name), &self.table)
    }

    pub fn commit(&self, batch: Batch) -> io::Result<()> {
        self.netlink.transact(batch.finalize().iter().collect::<Vec<_>>().concat())
    }

    /// Sends `batch` without its end message. The kernel checks such a batch, and then undoes it.
    pub fn dry_run(&self, batch: Batch) -> io::Result<()> {
        let mut messages = batch.finalize().iter().collect::<Vec<_>>().concat();
        messages.truncate(messages.len() - size_of::<libc::nlmsghdr>() - GENERIC_HEADER.len());
        self.netlink.transact(messages)
    }

    /// Returns the attributes of each object of one kind in our table.
    fn dump(&self, message: i32, filters: &[(u16, &str)]) -> io::Result<Vec<Vec<u8>>> {
        self.dump_with(message, filters, |attributes| Some(attributes.into()))
    }

    fn dump_with<T>(
        &self,
        message: i32,
        filters: &[(u16, &str)],
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let filter =
            |&(kind, name): &(u16, &str)| DefaultNla::new(kind, c_string(name).into_bytes_with_nul());
        let filters: Vec<_> = [(TABLE_ATTRIBUTE, TABLE)].iter().chain(filters).map(filter).collect();
        let mut request = GENERIC_HEADER.to_vec();
        request.resize(request.len() + filters.as_slice().buffer_len(), 0);
        filters.as_slice().emit(&mut request[GENERIC_HEADER.len()..]);

        let ours = |_: u16, payload: &[u8]| {
            let attributes = payload.get(GENERIC_HEADER.len()..)?;
            (text(attributes, TABLE_ATTRIBUTE)? == TABLE).then(|| read(attributes))?
        };
        Ok(unless_missing(self.netlink.dump(message_type(message), &request, ours))?.unwrap_or_default())
    }
}

fn batch_with_table(flags: u32) -> Batch {
    let mut batch = Batch::new();
    batch.add(&ffi::TableWithFlags(flags), MsgType::Add);
    batch
}

fn message_type(message: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|found| found.kind() == kind)?;
    let length = usize::from(found.length());
    found.into_inner().get(netlink_packet_core::NLA_HEADER_SIZE..length)
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_be_bytes(attribute(attributes, kind)?.try_into().ok()?))
}

fn name(attributes: &[u8], kind: u16) -> Option<Name> {
    text(attributes, kind).map(Name::from)
}

fn text(attributes: &[u8], kind: u16) -> Option<&str> {
    str::from_utf8(attribute(attributes, kind)?.strip_suffix(&[0])?).ok()
}
