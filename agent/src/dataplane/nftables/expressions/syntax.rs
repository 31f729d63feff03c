//! nftables as plain data, with builders that read like `nft`'s own language.
//!
//! Rules keep to forms that `nft` can list, if only as raw bits, because `nft` aborts on any other form.
//!
//! The kernel tests an aligned word of the packet in line, by a mask and `==`. Every other expression
//! costs it a call, so rules that most packets meet have few of those, and have them last.

use std::rc::Rc;

use rolewall_policy::net::Rate;
use smallvec::SmallVec;

use super::fields::{FAMILY, Family, Field, IN_LINK_TYPE, PRIORITY, PROTOCOL, TCP_FLAGS_WORD};

pub type Name = Rc<str>;
/// The bytes of a set's key. An address fits without an allocation.
pub type Key = SmallVec<[u8; 16]>;

/// Joins `parts` into a set's key. Where there are several, each is padded to whole registers.
pub fn key(parts: &[&[u8]]) -> Key {
    let mut key = Key::new();
    for part in parts {
        key.extend_from_slice(part);
        if parts.len() > 1 {
            key.resize(key.len().next_multiple_of(4), 0);
        }
    }
    key
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(Name),
    Goto(Name),
}

/// Every expression but `Load` works on what starts at the first register.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    Load {
        field: Field,
        register: u32,
    },
    Compare {
        operator: i32,
        value: Vec<u8>,
    },
    Mask(Vec<u8>),
    Lookup {
        set: Name,
        inverted: bool,
    },
    Update {
        set: Name,
        seconds: u32,
    },
    /// Takes a token from the key's bucket in a set, and fails unless there is none.
    Meter {
        set: Name,
        rate: Rate,
    },
    /// Adds the key to a map, with the number that starts at `register`.
    Remember {
        map: Name,
        register: u32,
    },
    Delete(Name),
    /// Puts the number that a map gives for the key in the first register.
    NumberByMap(Name),
    Count(Name),
    /// Sets the priority to the value in the first register, which `Immediate` has put there.
    SetPriority,
    Immediate(Vec<u8>),
    CountByMap(Name),
    Limit {
        per_second: u64,
        burst: u32,
    },
    Log {
        group: u16,
        prefix: &'static str,
    },
    Verdict(Verdict),
    VerdictByMap(Name),
}

impl Expr {
    /// Returns the same expression, with the name of its set passed through `rename`.
    pub fn with_set(mut self, rename: impl FnOnce(&Name) -> Name) -> Self {
        if let Self::Lookup { set, .. }
        | Self::Update { set, .. }
        | Self::Meter { set, .. }
        | Self::Delete(set) = &mut self
        {
            *set = rename(set);
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct NftRule(pub Vec<Expr>);

pub fn rule() -> NftRule {
    NftRule::default()
}

#[expect(clippy::wrong_self_convention, reason = "each `is_` adds a test, and reads as one")]
impl NftRule {
    fn with(mut self, expr: Expr) -> Self {
        self.0.push(expr);
        self
    }

    fn load(mut self, fields: &[Field]) -> Self {
        let mut register = 0;
        for &field in fields {
            self.0.push(Expr::Load { field, register });
            register += field.length.div_ceil(4);
        }
        self
    }

    fn compare(self, operator: i32, value: impl AsRef<[u8]>) -> Self {
        self.with(Expr::Compare { operator, value: value.as_ref().into() })
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.0.extend_from_slice(&other.0);
        self
    }

    pub fn family(self, family: &Family) -> Self {
        self.is(FAMILY, [family.number])
    }

    pub fn protocol(self, protocol: u8) -> Self {
        self.is(PROTOCOL, [protocol])
    }

    /// Tests `tcp flags & MASK == VALUE`, but does not test that the packet is TCP.
    pub fn flags(self, mask: u8, value: u8) -> Self {
        self.masked(TCP_FLAGS_WORD, [0, mask, 0, 0], [0, value, 0, 0])
    }

    pub fn flags_not(self, mask: u8, value: u8) -> Self {
        self.masked_not(TCP_FLAGS_WORD, [0, mask, 0, 0], [0, value, 0, 0])
    }

    pub fn ethernet(self) -> Self {
        self.is(IN_LINK_TYPE, libc::ARPHRD_ETHER.to_ne_bytes())
    }

    /// Tests that `field` equals `value`. A value shorter than the field matches as a prefix.
    pub fn is(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_EQ, value)
    }

    pub fn is_not(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_NEQ, value)
    }

    pub fn below(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_LT, value)
    }

    pub fn at_least(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_GTE, value)
    }

    pub fn between(self, field: Field, first: impl AsRef<[u8]>, last: impl AsRef<[u8]>) -> Self {
        self.at_least(field, first).compare(libc::NFT_CMP_LTE, last)
    }

    pub fn masked<const N: usize>(self, field: Field, mask: [u8; N], value: [u8; N]) -> Self {
        self.load(&[field]).with(Expr::Mask(mask.into())).compare(libc::NFT_CMP_EQ, value)
    }

    pub fn masked_not<const N: usize>(self, field: Field, mask: [u8; N], value: [u8; N]) -> Self {
        self.load(&[field]).with(Expr::Mask(mask.into())).compare(libc::NFT_CMP_NEQ, value)
    }

    /// Tests that any of `bits` is set in `field`.
    pub fn has<const N: usize>(self, field: Field, bits: [u8; N]) -> Self {
        self.masked_not(field, bits, [0; N])
    }

    pub fn is_in(self, fields: &[Field], set: &Name) -> Self {
        self.load(fields).with(Expr::Lookup { set: set.clone(), inverted: false })
    }

    pub fn is_not_in(self, fields: &[Field], set: &Name) -> Self {
        self.load(fields).with(Expr::Lookup { set: set.clone(), inverted: true })
    }

    /// Adds the key to a set, or renews it. The rule fails if the set is full.
    pub fn update(self, fields: &[Field], set: &Name, seconds: u32) -> Self {
        self.load(fields).with(Expr::Update { set: set.clone(), seconds })
    }

    /// Tests that packets with this key have come faster than `rate`. The rule fails if the set is full.
    pub fn is_over(self, fields: &[Field], set: &Name, rate: Rate) -> Self {
        self.load(fields).with(Expr::Meter { set: set.clone(), rate })
    }

    pub fn delete(self, fields: &[Field], set: &Name) -> Self {
        self.load(fields).with(Expr::Delete(set.clone()))
    }

    pub fn set_priority(self, priority: u32) -> Self {
        self.with(Expr::Immediate(priority.to_ne_bytes().into())).with(Expr::SetPriority)
    }

    /// The rule fails if the map does not hold the key.
    pub fn set_priority_by(self, fields: &[Field], map: &Name) -> Self {
        self.load(fields).with(Expr::NumberByMap(map.clone())).with(Expr::SetPriority)
    }

    /// Adds the key to a map, with the packet's priority as its value. The rule fails if the map is full.
    pub fn remember_priority(self, fields: &[Field], map: &Name) -> Self {
        let register = fields.iter().map(|field| field.length.div_ceil(4)).sum();
        self.load(&[fields, &[PRIORITY]].concat()).with(Expr::Remember { map: map.clone(), register })
    }

    pub fn count(self, counter: &Name) -> Self {
        self.with(Expr::Count(counter.clone()))
    }

    /// Counts in the counter that `map` gives for `field`. The rule fails if the map does not hold the key.
    pub fn count_by(self, field: Field, map: &Name) -> Self {
        self.load(&[field]).with(Expr::CountByMap(map.clone()))
    }

    pub fn limit(self, per_second: u64, burst: u32) -> Self {
        self.with(Expr::Limit { per_second, burst })
    }

    /// Sends the packet to whoever listens to an nflog group.
    pub fn log(self, group: u16, prefix: &'static str) -> Self {
        self.with(Expr::Log { group, prefix })
    }

    pub fn verdict_by(self, field: Field, map: &Name) -> Self {
        self.load(&[field]).with(Expr::VerdictByMap(map.clone()))
    }

    pub fn then(self, verdict: Verdict) -> Self {
        self.with(Expr::Verdict(verdict))
    }

    pub fn accept(self) -> Self {
        self.then(Verdict::Accept)
    }

    pub fn jump(self, chain: &Name) -> Self {
        self.then(Verdict::Jump(chain.clone()))
    }

    pub fn goto(self, chain: &Name) -> Self {
        self.then(Verdict::Goto(chain.clone()))
    }
}

#[derive(Hash)]
pub struct Chain {
    pub name: Name,
    pub hook: Option<(nftnl::Hook, nftnl::Priority)>,
    pub rules: Vec<NftRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Set {
    pub key: Vec<Field>,
    pub kind: SetKind,
    pub elements: Vec<Element>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SetKind {
    Exact,
    Intervals,
    /// A set whose keys the agent changes while it is in use.
    Variable,
    /// A set that rules fill with keys that expire.
    Dynamic {
        capacity: u32,
    },
    /// A map that rules fill with priorities, each of which lasts this many seconds.
    Cache {
        capacity: u32,
        seconds: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    pub key: Key,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    None,
    /// The key is the first one past an interval.
    End,
    Seconds(u32),
    Jump(Name),
    Counter(Name),
    Priority(u32),
}
