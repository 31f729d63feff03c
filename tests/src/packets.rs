//! Building frames byte by byte, and putting them on a link.

use std::io::IoSlice;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{self, MsgFlags, MultiHeaders};
use socket2::{Domain, Protocol, Socket, Type};

use crate::host::Host;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const GRE: u8 = 47;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;
/// A raw socket of this protocol sends packets as they are, through netfilter.
pub const WHOLE_PACKETS: u8 = 255;
pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const FRAGMENT: u8 = 44;
pub const DESTINATION_OPTIONS: u8 = 60;

pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

#[derive(Clone, Debug)]
pub struct Packet {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// What the IP header names.
    pub protocol: u8,
    pub hop_limit: u8,
    /// For IPv4: its options, and its identification, flags and fragment offset.
    pub options: Vec<u8>,
    pub fragment: [u8; 4],
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(source: IpAddr, destination: IpAddr, protocol: u8, payload: &[u8]) -> Self {
        Self {
            source,
            destination,
            protocol,
            hop_limit: 64,
            options: vec![],
            fragment: [0; 4],
            payload: payload.into(),
        }
    }

    pub fn tcp(source: IpAddr, destination: IpAddr, ports: [u16; 2], flags: u8, data: &[u8]) -> Self {
        let rest = [0, 0, 0, 1, 0, 0, 0, 0, 5 << 4, flags, 0xff, 0xff, 0, 0, 0, 0];
        Self::new(source, destination, TCP, &[&words(&ports), &rest[..], data].concat()).with_checksum_at(16)
    }

    pub fn udp(source: IpAddr, destination: IpAddr, [from, to]: [u16; 2], data: &[u8]) -> Self {
        let header = words(&[from, to, 8 + data.len() as u16, 0]);
        Self::new(source, destination, UDP, &[&header, data].concat()).with_checksum_at(6)
    }

    /// `body` starts after the checksum.
    pub fn icmp(source: IpAddr, destination: IpAddr, [kind, code]: [u8; 2], body: &[u8]) -> Self {
        let protocol = if source.is_ipv6() { ICMPV6 } else { ICMP };
        Self::new(source, destination, protocol, &[&[kind, code, 0, 0], body].concat()).with_checksum_at(2)
    }

    pub fn with_hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    pub fn with_checksum_at(mut self, offset: usize) -> Self {
        let mut covered = self.payload.clone();
        if self.protocol != ICMP {
            let rest = words(&[self.protocol.into(), self.payload.len() as u16]);
            covered = [octets(self.source), octets(self.destination), rest, covered].concat();
        }
        self.payload[offset..][..2].copy_from_slice(&checksum(&covered));
        self
    }

    /// Puts an IPv6 extension header first. `body` follows its next-header and length bytes.
    pub fn behind(self, header: u8, body: &[u8]) -> Self {
        let start = [self.protocol, ((body.len() + 2) / 8 - 1) as u8];
        Self { protocol: header, payload: [&start, body, &self.payload].concat(), ..self }
    }

    /// Puts first an extension header of `length` bytes that asks for nothing.
    pub fn behind_padding(self, header: u8, length: usize) -> Self {
        // An option that every receiver skips. As a routing header, no segments are left.
        let start = if header == ROUTING { [253, 0] } else { [0x1e, length as u8 - 4] };
        self.behind(header, &[&start[..], &vec![0; length - 4]].concat())
    }

    /// Cut every `size` bytes, which is a multiple of 8.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Self> {
        let part = |(index, part): (usize, &[u8])| {
            let (offset, has_more) =
                ((index * size) as u16, u16::from((index + 1) * size < self.payload.len()));
            let mut packet = Self { payload: part.into(), ..self.clone() };
            if self.source.is_ipv6() {
                return packet.behind(FRAGMENT, &words(&[offset | has_more, 0, id]));
            }
            packet.fragment.copy_from_slice(&words(&[id, (offset / 8) | has_more << 13]));
            packet
        };
        self.payload.chunks(size).enumerate().map(part).collect()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let addresses = [octets(self.source), octets(self.destination)].concat();
        if self.source.is_ipv6() {
            let start = words(&[0x6000, 0, self.payload.len() as u16]);
            return [&start, &[self.protocol, self.hop_limit][..], &addresses, &self.payload].concat();
        }
        let header_length = 20 + self.options.len() as u16;
        let start = words(&[0x4000 | (header_length / 4) << 8, header_length + self.payload.len() as u16]);
        let middle = [self.hop_limit, self.protocol, 0, 0];
        let mut bytes =
            [&start, &self.fragment[..], &middle, &addresses, &self.options, &self.payload].concat();
        mend_ipv4_checksum(&mut bytes);
        bytes
    }

    pub fn frame(&self, to: [u8; 6]) -> Vec<u8> {
        let ethertype = if self.source.is_ipv6() { 0x86dd } else { 0x0800 };
        frame(to, ethertype, &self.bytes())
    }
}

pub fn frame(to: [u8; 6], ethertype: u16, payload: &[u8]) -> Vec<u8> {
    [&to[..], &[2, 0, 0, 0, 0, 0xee], &ethertype.to_be_bytes(), payload].concat()
}

/// Adds an outermost VLAN tag.
pub fn tagged(frame: &[u8], ethertype: u16, vlan: u16) -> Vec<u8> {
    [&frame[..12], &words(&[ethertype, vlan]), &frame[12..]].concat()
}

pub fn mend_ipv4_checksum(packet: &mut [u8]) {
    let length = packet.first().map_or(0, |first| usize::from(first & 0x0f) * 4);
    if (20..=packet.len()).contains(&length) {
        packet[10..12].fill(0);
        let sum = checksum(&packet[..length]);
        packet[10..12].copy_from_slice(&sum);
    }
}

pub fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(pair.get(1).copied().unwrap_or(0));
    let sum = bytes.chunks(2).map(word).sum::<u64>() % 0xffff;
    (!(sum as u16)).to_be_bytes()
}

/// A packet socket on one link.
pub struct Wire(Socket);

impl Host {
    /// It only sends.
    pub fn wire(&self, link: &str) -> Wire {
        self.receiver(link, 0)
    }

    /// It gets the frames of one ethertype that both XDP and tc let by.
    pub fn receiver(&self, link: &str, ethertype: u16) -> Wire {
        let protocol = Protocol::from(i32::from(ethertype.to_be()));
        let socket = self.enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(protocol))).unwrap();
        socket::bind(socket.as_raw_fd(), &self.link_address(link)).unwrap();
        Wire(socket)
    }
}

impl Wire {
    pub fn send(&self, frame: &[u8]) {
        self.0.send(frame).unwrap();
    }

    /// The sender is told if its own node's tc program drops the frame.
    pub fn try_send(&self, frame: &[u8]) -> bool {
        self.0.send(frame).is_ok()
    }

    /// In one system call.
    pub fn send_all(&self, frames: &[Vec<u8>]) {
        let slices: Vec<_> = frames.iter().map(|frame| [IoSlice::new(frame)]).collect();
        let mut headers = MultiHeaders::<()>::preallocate(frames.len(), None);
        let addresses = vec![None; frames.len()];
        let sent =
            socket::sendmmsg(self.0.as_raw_fd(), &mut headers, &slices, addresses, [], MsgFlags::empty());
        assert_eq!(sent.unwrap().count(), frames.len());
    }

    pub fn receive_within(&self, wait: Duration) -> Option<Vec<u8>> {
        self.0.set_read_timeout(Some(wait)).unwrap();
        let flags = if wait.is_zero() { MsgFlags::MSG_DONTWAIT } else { MsgFlags::empty() };
        let mut frame = vec![0; 16384];
        let length = socket::recv(self.0.as_raw_fd(), &mut frame, flags).ok()?;
        frame.truncate(length);
        Some(frame)
    }
}
