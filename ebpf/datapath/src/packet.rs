//! Parsing the IP and transport headers.

use bytemuck::{Pod, Zeroable};

use crate::layout::Address;

pub const ICMP: u8 = 1;
pub const IGMP: u8 = 2;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

const ESP: u8 = 50;
const AH: u8 = 51;
const ESP_IN_UDP: u16 = 4500;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
/// The limit is twice as many headers as there can be if each appears as often as RFC 8200 recommends.
const MAX_EXTENSION_HEADERS: usize = 10;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// ICMP and ICMPv6 types that ask a question, each with the type that answers it.
pub const ICMP_QUERIES: [(u8, u8); 2] = [(8, 0), (13, 14)];
pub const ICMPV6_QUERIES: [(u8, u8); 1] = [(128, 129)];
/// The ICMP types that quote a packet. In ICMPv6, all below 128 do.
pub const ICMP_ERRORS: [u8; 5] = [3, 4, 5, 11, 12];

/// What the parser needs of a frame.
pub trait Bytes {
    fn read<T: Pod>(&self, offset: u32) -> Option<T>;

    /// The frame's length if the kernel has coalesced it, when an IP length of 0 means "over 64 KiB".
    fn coalesced_length(&self) -> Option<u32>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    pub source: Address,
    pub destination: Address,
    pub is_ipv6: bool,
    pub protocol: u8,
    pub hop_limit: u8,
    pub kind: Kind,
    /// The source port, or an ICMP message's identifier.
    pub source_port: u16,
    /// The destination port, or an ICMP message's type and then its code.
    pub destination_port: u16,
    /// Where the transport header starts in the frame.
    pub transport: u32,
    /// The IP length.
    pub length: u32,
}

/// The part that a packet can play in a flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// UDP, SCTP, or a protocol without ports: it may be a request or a reply.
    #[default]
    Datagram,
    /// A TCP SYN without ACK.
    Syn,
    Segment,
    Fin,
    Reset,
    Query,
    Answer,
    /// An ICMP error.
    Error,
    /// Any other ICMP message.
    Notice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Parsed {
    Complete,
    /// A fragment after the first has no transport header, and is harmless without the first.
    LaterFragment,
    Malformed,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ipv4Header {
    version_and_words: u8,
    _service: u8,
    length: u16,
    _id: u16,
    fragment: u16,
    hop_limit: u8,
    protocol: u8,
    _checksum: u16,
    source: u32,
    destination: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ipv6Header {
    version: u8,
    _flow: [u8; 3],
    length: u16,
    next: u8,
    hop_limit: u8,
    source: [u64; 2],
    destination: [u64; 2],
}

/// Fills in `packet`, which must be blank, from the IP header at `offset`. Call it by `Frame::parse`.
#[inline(always)]
pub fn parse(
    frame: &(impl Bytes + ?Sized),
    offset: u32,
    is_ipv6: bool,
    is_quoted: bool,
    packet: &mut Packet,
) -> Parsed {
    let fragment = if is_ipv6 { ipv6(frame, offset, packet) } else { ipv4(frame, offset, packet) };
    let Some(fragment) = fragment else { return Parsed::Malformed };
    if fragment.is_later {
        return Parsed::LaterFragment;
    }
    // What lies past the IP length is padding, which the kernel cuts off.
    let room = packet.length.checked_sub(packet.transport.wrapping_sub(offset));
    match room.and_then(|room| transport(frame, packet, room, is_quoted, fragment.has_more)) {
        Some(()) => Parsed::Complete,
        None => Parsed::Malformed,
    }
}

/// Reads the destination address, however malformed the rest of the packet is.
#[inline(always)]
pub fn destination(frame: &(impl Bytes + ?Sized), offset: u32, is_ipv6: bool) -> Option<Address> {
    Some(match is_ipv6 {
        true => ipv6_address(frame.read::<Ipv6Header>(offset)?.destination),
        false => ipv4_address(frame.read::<Ipv4Header>(offset)?.destination),
    })
}

/// The IP packet's whole length. `header` is how much of it the stated length leaves out.
#[inline(always)]
fn ip_length(frame: &(impl Bytes + ?Sized), offset: u32, stated: u16, header: u32) -> u32 {
    match stated {
        0 => frame.coalesced_length().map_or(header, |whole| whole.wrapping_sub(offset)),
        _ => u32::from(u16::from_be(stated)) + header,
    }
}

#[inline(always)]
fn ipv4_address(bits: u32) -> Address {
    Address { high: 0, low: u32::from_be(bits).into() }
}

#[inline(always)]
fn ipv6_address([high, low]: [u64; 2]) -> Address {
    Address { high: u64::from_be(high), low: u64::from_be(low) }
}

#[derive(Default)]
struct Fragment {
    is_later: bool,
    has_more: bool,
}

#[inline(always)]
fn ipv4(frame: &(impl Bytes + ?Sized), offset: u32, packet: &mut Packet) -> Option<Fragment> {
    let header: Ipv4Header = frame.read(offset)?;
    packet.length = ip_length(frame, offset, header.length, 0);
    if !(0x45..=0x4f).contains(&header.version_and_words) {
        return None;
    }
    (packet.source, packet.destination) = (ipv4_address(header.source), ipv4_address(header.destination));
    (packet.protocol, packet.hop_limit) = (header.protocol, header.hop_limit);
    packet.transport = offset.wrapping_add(u32::from(header.version_and_words & 0x0f) * 4);
    let fragment = u16::from_be(header.fragment);
    Some(Fragment { is_later: fragment & 0x1fff != 0, has_more: fragment & 0x2000 != 0 })
}

#[inline(always)]
fn ipv6(frame: &(impl Bytes + ?Sized), offset: u32, packet: &mut Packet) -> Option<Fragment> {
    let header: Ipv6Header = frame.read(offset)?;
    packet.length = ip_length(frame, offset, header.length, size_of::<Ipv6Header>() as u32);
    if header.version >> 4 != 6 {
        return None;
    }
    (packet.source, packet.destination) = (ipv6_address(header.source), ipv6_address(header.destination));
    (packet.is_ipv6, packet.protocol, packet.hop_limit) = (true, header.next, header.hop_limit);
    packet.transport = offset.wrapping_add(size_of::<Ipv6Header>() as u32);

    let is_extension = |next| matches!(next, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS);
    let mut fragment = Fragment::default();
    if !is_extension(header.next) {
        return Some(fragment);
    }
    for _ in 0..MAX_EXTENSION_HEADERS {
        let [start, position]: [u16; 2] = frame.read(packet.transport)?;
        let [next, mut extra_octets] = start.to_ne_bytes();
        if packet.protocol == FRAGMENT {
            let position = u16::from_be(position);
            fragment = Fragment { is_later: position >> 3 != 0, has_more: position & 1 != 0 };
            if fragment.is_later {
                return Some(fragment);
            }
            extra_octets = 0;
        }
        packet.protocol = next;
        packet.transport = packet.transport.wrapping_add((u32::from(extra_octets) + 1) * 8);
        if !is_extension(next) {
            return Some(fragment);
        }
    }
    None
}

#[inline(always)]
fn transport(
    frame: &(impl Bytes + ?Sized),
    packet: &mut Packet,
    room: u32,
    is_quoted: bool,
    has_more: bool,
) -> Option<()> {
    // A quotation or a first fragment need only hold eight bytes of the header.
    let may_be_cut = is_quoted | has_more;
    let shortest = match packet.protocol {
        TCP => 20,
        UDP | ICMP | ICMPV6 => 8,
        SCTP => 12,
        _ => return Some(()),
    };
    if room < shortest && !(may_be_cut && room >= 8) {
        return None;
    }
    let [first, second, third, _]: [u16; 4] = frame.read(packet.transport)?;
    (packet.source_port, packet.destination_port) = (u16::from_be(first), u16::from_be(second));
    if packet.protocol == TCP {
        let rest =
            if room >= shortest { frame.read::<[u8; 2]>(packet.transport.wrapping_add(12)) } else { None };
        packet.kind = match rest {
            Some([words, _]) if words >> 4 < 5 => return None,
            Some([_, flags]) => tcp_kind(flags),
            None if is_quoted => Kind::Segment,
            // The TCP flags are in a fragment that we will pass unread, so this must not count as a reply.
            None if has_more => Kind::Syn,
            None => return None,
        };
    } else if matches!(packet.protocol, ICMP | ICMPV6) {
        (packet.source_port, packet.destination_port) = (u16::from_be(third), u16::from_be(first));
        packet.kind = icmp_kind(packet, packet.icmp_type());
    }
    Some(())
}

#[inline(always)]
fn tcp_kind(flags: u8) -> Kind {
    match flags {
        _ if flags & (SYN | ACK) == SYN => Kind::Syn,
        _ if flags & RST != 0 => Kind::Reset,
        _ if flags & FIN != 0 => Kind::Fin,
        _ => Kind::Segment,
    }
}

#[expect(clippy::manual_contains, reason = "on bytes, `contains` calls memchr")]
#[inline(always)]
fn icmp_kind(packet: &Packet, message_type: u8) -> Kind {
    let among = |queries: &[(u8, u8)], is_error| match message_type {
        _ if queries.iter().any(|&(query, _)| query == message_type) => Kind::Query,
        _ if queries.iter().any(|&(_, answer)| answer == message_type) => Kind::Answer,
        _ if is_error => Kind::Error,
        _ => Kind::Notice,
    };
    match (packet.protocol, packet.is_ipv6) {
        (ICMP, false) => among(&ICMP_QUERIES, ICMP_ERRORS.iter().any(|&error| error == message_type)),
        (ICMPV6, true) => among(&ICMPV6_QUERIES, message_type < 128),
        _ => Kind::Notice,
    }
}

impl Packet {
    #[inline(always)]
    pub fn is_ipsec(&self) -> bool {
        matches!((self.protocol, self.destination_port), (ESP | AH, _) | (UDP, ESP_IN_UDP))
    }

    #[inline(always)]
    pub fn icmp_type(&self) -> u8 {
        (self.destination_port >> 8) as u8
    }

    /// The type and code of the query that this ICMP message answers.
    #[inline(always)]
    fn query(&self) -> u16 {
        // Each answer's type follows its query's, but for the IPv4 echo.
        if self.icmp_type() == 0 {
            self.destination_port | 8 << 8
        } else {
            self.destination_port.wrapping_sub(1 << 8)
        }
    }

    /// The packet that this one would be an answer to.
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        let (source_port, destination_port) = match self.kind {
            Kind::Answer => (self.source_port, self.query()),
            _ => (self.destination_port, self.source_port),
        };
        Self { source: self.destination, destination: self.source, source_port, destination_port, ..*self }
    }
}
