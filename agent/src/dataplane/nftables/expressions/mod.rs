//! Rules, sets and chains as plain data.

mod fields;
mod syntax;

pub use self::fields::{
    BROADCAST, CT_DIRECTION, CT_STATE, CT_STATUS, DESTINATION_MAC, DESTINATION_PORT, DESTINATION_TYPE,
    DESTINATION_TYPE_ON_LINK, FAMILIES, Family, Field, IN_LINK, IN_LINK_KIND, IN_LINK_NAME, IPV4, IPV6,
    LOCAL, LOOPBACK, MARK, NO_LINK, ORIGINAL, OUT_LINK, OUT_LINK_KIND, OUT_LINK_NAME, PROTOCOL, REPLY,
    SOURCE_PORT, SOURCE_TYPE, STATE_NEW, STATE_RELATED, STATE_UNTRACKED, STATUS_CONFIRMED, STATUS_DNAT,
    STATUS_SNAT, Source, UNICAST, WAS_DECRYPTED, bits, octets, padded, transport,
};
pub use self::syntax::{Chain, Element, Expr, Key, Name, NftRule, Set, SetKind, Value, Verdict, key, rule};
