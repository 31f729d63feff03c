//! The parts of libnftnl that the `nftnl` crate does not wrap.

#![expect(
    unsafe_code,
    reason = "nftnl's traits for new expressions and messages work on raw libnftnl objects"
)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;

use nftnl::expr::Expression;
use nftnl::{MsgType, NlMsg, nftnl_sys as sys};
use rolewall_datapath::layout;
use rolewall_policy::net::Rate;

use crate::dataplane::nftables::expressions::{
    Element, Expr, ORIGINAL, PRIORITY, Set, SetKind, Source, Value, Verdict,
};

pub const TABLE: &str = "rolewall";
const FIRST_REGISTER: u32 = libc::NFT_REG32_00 as u32;
const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;
const NFT_OBJECT_COUNTER: u32 = 1;
const NFT_SET_OBJECT: i32 = 0x40;
const NFT_DYNSET_OP_DELETE: u32 = 2;
const NFT_FIB_RESULT_OIF: u32 = 1;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
/// `nft` packs the types of a key's parts into one number, this many bits each.
const DATA_TYPE_BITS: u32 = 6;

/// libnftnl's objects all take their attributes as a number and some bytes.
type Attribute = (u32, Vec<u8>);

fn number(attribute: u32, value: u32) -> Attribute {
    (attribute, value.to_ne_bytes().into())
}

fn milliseconds(attribute: u32, seconds: u32) -> Attribute {
    (attribute, (u64::from(seconds) * 1000).to_ne_bytes().into())
}

fn text(attribute: u32, value: &str) -> Attribute {
    (attribute, c_string(value).into_bytes_with_nul())
}

/// Converts a name for libnftnl. Our names are made of letters, digits and underscores, so none holds a NUL.
pub fn c_string(name: &str) -> CString {
    CString::new(name).unwrap_or_default()
}

/// Allocates a libnftnl object and sets its attributes, which copies them.
macro_rules! object {
    ($allocation:expr, $set:path, $attributes:expr) => {{
        // SAFETY: the allocating function takes nothing but constant strings.
        let object = NonNull::new(unsafe { $allocation }).unwrap_or_else(|| std::process::abort());
        for (attribute, value) in $attributes {
            // SAFETY: the object is live, and the value is as long as we say.
            unsafe { $set(object.as_ptr(), attribute as u16, value.as_ptr().cast(), value.len() as u32) };
        }
        object
    }};
}

impl Expression for Expr {
    fn to_expr(&self, _: &nftnl::Rule<'_>) -> NonNull<sys::nftnl_expr> {
        let (name, attributes) = self.attributes();
        let expression = object!(sys::nftnl_expr_alloc(name.as_ptr()), sys::nftnl_expr_set, attributes);
        if let Self::Meter { rate, .. } = self {
            let mut attributes = limit(rate.flows.into(), rate.seconds, rate.flows);
            attributes.push(number(sys::NFTNL_EXPR_LIMIT_FLAGS, libc::NFT_LIMIT_F_INV as u32));
            let bucket = object!(sys::nftnl_expr_alloc(c"limit".as_ptr()), sys::nftnl_expr_set, attributes);
            // SAFETY: both expressions are live, and the outer one takes the inner one over.
            unsafe {
                sys::nftnl_expr_set(
                    expression.as_ptr(),
                    sys::NFTNL_EXPR_DYNSET_EXPR as u16,
                    bucket.as_ptr().cast(),
                    0,
                )
            };
        }
        expression
    }
}

impl Expr {
    fn attributes(&self) -> (&'static CStr, Vec<Attribute>) {
        let lookup = |set| {
            vec![number(sys::NFTNL_EXPR_LOOKUP_SREG, FIRST_REGISTER), text(sys::NFTNL_EXPR_LOOKUP_SET, set)]
        };
        let dynset = |set, operation| {
            vec![
                number(sys::NFTNL_EXPR_DYNSET_SREG_KEY, FIRST_REGISTER),
                number(sys::NFTNL_EXPR_DYNSET_OP, operation),
                text(sys::NFTNL_EXPR_DYNSET_SET_NAME, set),
            ]
        };
        let and = |mut attributes: Vec<Attribute>, last| {
            attributes.push(last);
            attributes
        };
        match self {
            Self::Load { field, register } => load(field.source, field.length, FIRST_REGISTER + register),
            Self::Compare { operator, value } => (
                c"cmp",
                vec![
                    number(sys::NFTNL_EXPR_CMP_SREG, FIRST_REGISTER),
                    number(sys::NFTNL_EXPR_CMP_OP, *operator as u32),
                    (sys::NFTNL_EXPR_CMP_DATA, value.clone()),
                ],
            ),
            Self::Mask(mask) => (
                c"bitwise",
                vec![
                    number(sys::NFTNL_EXPR_BITWISE_SREG, FIRST_REGISTER),
                    number(sys::NFTNL_EXPR_BITWISE_DREG, FIRST_REGISTER),
                    number(sys::NFTNL_EXPR_BITWISE_LEN, mask.len() as u32),
                    (sys::NFTNL_EXPR_BITWISE_MASK, mask.clone()),
                    (sys::NFTNL_EXPR_BITWISE_XOR, vec![0; mask.len()]),
                ],
            ),
            Self::Lookup { set, inverted } => {
                (c"lookup", and(lookup(set), number(sys::NFTNL_EXPR_LOOKUP_FLAGS, u32::from(*inverted))))
            }
            Self::VerdictByMap(map) => {
                (c"lookup", and(lookup(map), number(sys::NFTNL_EXPR_LOOKUP_DREG, VERDICT_REGISTER)))
            }
            Self::Update { set, seconds } | Self::Meter { set, rate: Rate { seconds, .. } } => {
                let timeout = milliseconds(sys::NFTNL_EXPR_DYNSET_TIMEOUT, *seconds);
                (c"dynset", and(dynset(set, libc::NFT_DYNSET_OP_UPDATE as u32), timeout))
            }
            Self::NumberByMap(map) => {
                (c"lookup", and(lookup(map), number(sys::NFTNL_EXPR_LOOKUP_DREG, FIRST_REGISTER)))
            }
            Self::Remember { map, register } => {
                let value = number(sys::NFTNL_EXPR_DYNSET_SREG_DATA, FIRST_REGISTER + register);
                (c"dynset", and(dynset(map, libc::NFT_DYNSET_OP_ADD as u32), value))
            }
            Self::Delete(set) => (c"dynset", dynset(set, NFT_DYNSET_OP_DELETE)),
            Self::Immediate(value) => (
                c"immediate",
                vec![
                    number(sys::NFTNL_EXPR_IMM_DREG, FIRST_REGISTER),
                    (sys::NFTNL_EXPR_IMM_DATA, value.clone()),
                ],
            ),
            Self::SetPriority => (
                c"meta",
                vec![
                    number(sys::NFTNL_EXPR_META_KEY, libc::NFT_META_PRIORITY as u32),
                    number(sys::NFTNL_EXPR_META_SREG, FIRST_REGISTER),
                ],
            ),
            Self::Count(counter) => (
                c"objref",
                vec![
                    number(sys::NFTNL_EXPR_OBJREF_IMM_TYPE, NFT_OBJECT_COUNTER),
                    text(sys::NFTNL_EXPR_OBJREF_IMM_NAME, counter),
                ],
            ),
            Self::CountByMap(map) => (
                c"objref",
                vec![
                    number(sys::NFTNL_EXPR_OBJREF_SET_SREG, FIRST_REGISTER),
                    text(sys::NFTNL_EXPR_OBJREF_SET_NAME, map),
                ],
            ),
            Self::Limit { per_second, burst } => (c"limit", limit(*per_second, 1, *burst)),
            Self::Log { group, prefix } => (
                c"log",
                vec![
                    (sys::NFTNL_EXPR_LOG_GROUP, group.to_ne_bytes().into()),
                    text(sys::NFTNL_EXPR_LOG_PREFIX, prefix),
                ],
            ),
            Self::Verdict(verdict) => (c"immediate", immediate(verdict)),
        }
    }
}

fn limit(packets: u64, seconds: u32, burst: u32) -> Vec<Attribute> {
    vec![
        (sys::NFTNL_EXPR_LIMIT_RATE, packets.to_ne_bytes().into()),
        (sys::NFTNL_EXPR_LIMIT_UNIT, u64::from(seconds).to_ne_bytes().into()),
        number(sys::NFTNL_EXPR_LIMIT_BURST, burst),
    ]
}

fn load(source: Source, length: u32, register: u32) -> (&'static CStr, Vec<Attribute>) {
    let numbers =
        |pairs: &[(u32, u32)]| pairs.iter().map(|&(attribute, value)| number(attribute, value)).collect();
    let fib = |result, flags| {
        let (to, asked) = (sys::NFTNL_EXPR_FIB_DREG, sys::NFTNL_EXPR_FIB_RESULT);
        (c"fib", numbers(&[(to, register), (asked, result), (sys::NFTNL_EXPR_FIB_FLAGS, flags)]))
    };
    match source {
        Source::Constant(value) => (
            c"immediate",
            numbers(&[(sys::NFTNL_EXPR_IMM_DREG, register), (sys::NFTNL_EXPR_IMM_DATA, value)]),
        ),
        Source::Meta(key) => {
            (c"meta", numbers(&[(sys::NFTNL_EXPR_META_DREG, register), (sys::NFTNL_EXPR_META_KEY, key)]))
        }
        Source::Conntrack(key) => {
            (c"ct", numbers(&[(sys::NFTNL_EXPR_CT_DREG, register), (sys::NFTNL_EXPR_CT_KEY, key)]))
        }
        Source::Route(key) => {
            (c"rt", numbers(&[(sys::NFTNL_EXPR_RT_DREG, register), (sys::NFTNL_EXPR_RT_KEY, key)]))
        }
        Source::Socket(key) => (
            c"socket",
            numbers(&[(sys::NFTNL_EXPR_SOCKET_DREG, register), (sys::NFTNL_EXPR_SOCKET_KEY, key)]),
        ),
        Source::Payload { header, offset } => (
            c"payload",
            numbers(&[
                (sys::NFTNL_EXPR_PAYLOAD_DREG, register),
                (sys::NFTNL_EXPR_PAYLOAD_BASE, header),
                (sys::NFTNL_EXPR_PAYLOAD_OFFSET, offset),
                (sys::NFTNL_EXPR_PAYLOAD_LEN, length),
            ]),
        ),
        Source::ConntrackOriginal(key) => {
            let (name, mut attributes) = load(Source::Conntrack(key), length, register);
            attributes.push((sys::NFTNL_EXPR_CT_DIR, ORIGINAL.into()));
            (name, attributes)
        }
        Source::AddressType { flags } => fib(NFT_FIB_RESULT_ADDRTYPE, flags),
        Source::RouteLink { flags } => fib(NFT_FIB_RESULT_OIF, flags),
    }
}

fn immediate(verdict: &Verdict) -> Vec<Attribute> {
    let (code, chain) = match verdict {
        Verdict::Accept => (libc::NF_ACCEPT, None),
        Verdict::Drop => (libc::NF_DROP, None),
        Verdict::Return => (libc::NFT_RETURN, None),
        Verdict::Jump(chain) => (libc::NFT_JUMP, Some(chain)),
        Verdict::Goto(chain) => (libc::NFT_GOTO, Some(chain)),
    };
    let mut attributes = vec![
        number(sys::NFTNL_EXPR_IMM_DREG, VERDICT_REGISTER),
        number(sys::NFTNL_EXPR_IMM_VERDICT, code as u32),
    ];
    attributes.extend(chain.map(|chain| text(sys::NFTNL_EXPR_IMM_CHAIN, chain)));
    attributes
}

/// Starts a message in `buffer`, which must have room for the longest one.
unsafe fn header(
    buffer: *mut c_void,
    sequence: u32,
    action: MsgType,
    add: i32,
    delete: i32,
) -> *mut libc::nlmsghdr {
    let (message, flags) = if action == MsgType::Add { (add, libc::NLM_F_CREATE) } else { (delete, 0) };
    // SAFETY: the caller vouches for the buffer.
    unsafe {
        sys::nftnl_nlmsg_build_hdr(
            buffer.cast(),
            message as u16,
            libc::NFPROTO_INET as u16,
            flags as u16,
            sequence,
        )
    }
}

/// Our table, with its flags. The `nftnl` crate's own message always clears them.
pub struct TableWithFlags(pub u32);

// SAFETY: the message is far shorter than the longest one.
unsafe impl NlMsg for TableWithFlags {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, action: MsgType) {
        let attributes = [text(sys::NFTNL_TABLE_NAME, TABLE), number(sys::NFTNL_TABLE_FLAGS, self.0)];
        let table = object!(sys::nftnl_table_alloc(), sys::nftnl_table_set_data, attributes).as_ptr();
        // SAFETY: the caller vouches for the buffer, and the object is not used after it is freed.
        unsafe {
            let header = header(buffer, sequence, action, libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE);
            sys::nftnl_table_nlmsg_build_payload(header, table);
            sys::nftnl_table_free(table);
        }
    }
}

/// A named counter, and what it starts at. Deleting needs no count.
pub struct Counter<'a>(pub &'a str, pub Option<layout::Counter>);

// SAFETY: the message is far shorter than the longest one.
unsafe impl NlMsg for Counter<'_> {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, action: MsgType) {
        let mut attributes = vec![
            text(sys::NFTNL_OBJ_TABLE, TABLE),
            text(sys::NFTNL_OBJ_NAME, self.0),
            number(sys::NFTNL_OBJ_TYPE, NFT_OBJECT_COUNTER),
        ];
        if let Some(layout::Counter { packets, bytes }) = self.1 {
            attributes.push((sys::NFTNL_OBJ_CTR_PKTS, packets.to_ne_bytes().into()));
            attributes.push((sys::NFTNL_OBJ_CTR_BYTES, bytes.to_ne_bytes().into()));
        }
        let counter = object!(sys::nftnl_obj_alloc(), sys::nftnl_obj_set_data, attributes).as_ptr();
        // SAFETY: the caller vouches for the buffer, and the object is not used after it is freed.
        unsafe {
            let header = header(buffer, sequence, action, libc::NFT_MSG_NEWOBJ, libc::NFT_MSG_DELOBJ);
            sys::nftnl_obj_nlmsg_build_payload(header, counter);
            sys::nftnl_obj_free(counter);
        }
    }
}

/// A named set without its elements. Deleting needs no definition.
pub struct Declaration<'a>(pub &'a str, pub Option<&'a Set>);

// SAFETY: the message is far shorter than the longest one.
unsafe impl NlMsg for Declaration<'_> {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, action: MsgType) {
        let mut attributes = set_name(self.0);
        if let Some(set) = self.1 {
            attributes.push(number(sys::NFTNL_SET_ID, sequence));
            attributes.extend(definition(set));
        }
        let set = object!(sys::nftnl_set_alloc(), sys::nftnl_set_set_data, attributes).as_ptr();
        // SAFETY: the caller vouches for the buffer, and the object is not used after it is freed.
        unsafe {
            let header = header(buffer, sequence, action, libc::NFT_MSG_NEWSET, libc::NFT_MSG_DELSET);
            sys::nftnl_set_nlmsg_build_payload(header, set);
            sys::nftnl_set_free(set);
        }
    }
}

fn set_name(name: &str) -> Vec<Attribute> {
    vec![text(sys::NFTNL_SET_TABLE, TABLE), text(sys::NFTNL_SET_NAME, name)]
}

fn definition(set: &Set) -> Vec<Attribute> {
    let key_length = match set.key[..] {
        [only] => only.length,
        _ => set.key.iter().map(|part| part.length.next_multiple_of(4)).sum(),
    };
    let key_type = set.key.iter().fold(0, |packed, part| packed << DATA_TYPE_BITS | part.data_type);
    let mut attributes =
        vec![number(sys::NFTNL_SET_KEY_LEN, key_length), number(sys::NFTNL_SET_KEY_TYPE, key_type)];
    let priorities = || {
        [
            number(sys::NFTNL_SET_DATA_TYPE, PRIORITY.data_type),
            number(sys::NFTNL_SET_DATA_LEN, PRIORITY.length),
        ]
    };
    // A known size lets the kernel pick a plain hash table. Nobody can change a constant set in use.
    let (mut flags, size) = match set.kind {
        SetKind::Exact => (libc::NFT_SET_CONSTANT, Some(set.elements.len() as u32)),
        SetKind::Intervals => (libc::NFT_SET_CONSTANT | libc::NFT_SET_INTERVAL, None),
        SetKind::Variable => (0, None),
        SetKind::Dynamic { capacity } => (libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT, Some(capacity)),
        SetKind::Cache { capacity, seconds } => {
            attributes.push(milliseconds(sys::NFTNL_SET_TIMEOUT, seconds));
            attributes.extend(priorities());
            (libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT | libc::NFT_SET_MAP, Some(capacity))
        }
    };
    attributes.extend(size.map(|size| number(sys::NFTNL_SET_DESC_SIZE, size)));
    match set.elements.first().map(|element| &element.value) {
        Some(Value::Jump(_)) => {
            flags |= libc::NFT_SET_MAP;
            attributes.push(number(sys::NFTNL_SET_DATA_TYPE, libc::NFT_DATA_VERDICT));
        }
        Some(Value::Counter(_)) => {
            flags |= NFT_SET_OBJECT;
            attributes.push(number(sys::NFTNL_SET_OBJ_TYPE, NFT_OBJECT_COUNTER));
        }
        Some(Value::Priority(_)) => {
            flags |= libc::NFT_SET_MAP;
            attributes.extend(priorities());
        }
        _ => {}
    }
    attributes.push(number(sys::NFTNL_SET_FLAGS, flags as u32));
    attributes
}

/// A message with as many of a set's elements as are sure to fit in it.
pub struct Elements<'a>(&'a str, &'a [Element]);

impl<'a> Elements<'a> {
    /// A key has at most 48 bytes and our names fewer than 100, so an element takes under 200 bytes.
    const MAX_PER_MESSAGE: usize = 256;

    pub fn messages(set: &'a str, elements: &'a [Element]) -> impl Iterator<Item = Self> {
        elements.chunks(Self::MAX_PER_MESSAGE).map(move |elements| Self(set, elements))
    }
}

// SAFETY: `messages` keeps each message under 64 KiB.
unsafe impl NlMsg for Elements<'_> {
    unsafe fn write(&self, buffer: *mut c_void, sequence: u32, action: MsgType) {
        let set = object!(sys::nftnl_set_alloc(), sys::nftnl_set_set_data, set_name(self.0)).as_ptr();
        for Element { key, value } in self.1 {
            let mut attributes = vec![(sys::NFTNL_SET_ELEM_KEY, key.to_vec())];
            match value {
                Value::None => {}
                Value::End => {
                    attributes.push(number(sys::NFTNL_SET_ELEM_FLAGS, libc::NFT_SET_ELEM_INTERVAL_END as u32))
                }
                Value::Seconds(seconds) => {
                    attributes.push(milliseconds(sys::NFTNL_SET_ELEM_TIMEOUT, *seconds))
                }
                Value::Counter(counter) => attributes.push(text(sys::NFTNL_SET_ELEM_OBJREF, counter)),
                Value::Priority(priority) => attributes.push(number(sys::NFTNL_SET_ELEM_DATA, *priority)),
                Value::Jump(chain) => attributes.extend([
                    number(sys::NFTNL_SET_ELEM_VERDICT, libc::NFT_JUMP as u32),
                    text(sys::NFTNL_SET_ELEM_CHAIN, chain),
                ]),
            }
            let element = object!(sys::nftnl_set_elem_alloc(), sys::nftnl_set_elem_set, attributes);
            // SAFETY: the set and the element are live, and the set takes the element over.
            unsafe { sys::nftnl_set_elem_add(set, element.as_ptr()) };
        }
        // SAFETY: the caller vouches for the buffer, and the object is not used after it is freed.
        unsafe {
            let header = header(buffer, sequence, action, libc::NFT_MSG_NEWSETELEM, libc::NFT_MSG_DELSETELEM);
            sys::nftnl_set_elems_nlmsg_build_payload(header, set);
            sys::nftnl_set_free(set);
        }
    }
}
