//! The packet parser never panics, and agrees with etherparse wherever that finds a whole packet.

#![no_main]

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use libfuzzer_sys::fuzz_target;
use rolewall_datapath::frame::{self, Frame, MacField, Payload};
use rolewall_datapath::layout::{Address, Link};
use rolewall_datapath::link_control::is_link_control;
use rolewall_datapath::packet::{Kind, Packet, Parsed};

const ETHERNET: Link = Link { mac: [0; 3], flags: 0, header_length: 14, index: 0, ports: 0, vlans: 0 };
const AUTHENTICATION: u8 = 51;

fuzz_target!(|frame: &[u8]| {
    let mut ours = Packet::default();
    let parsed = match frame::open(frame, &ETHERNET, MacField::Destination).0 {
        Payload::Ip { offset, is_ipv6 } => frame.parse(offset, is_ipv6, false, &mut ours),
        _ => return,
    };
    if parsed == Parsed::Complete {
        let _ = (is_link_control(&ours), ours.reversed());
        frame.parse(ours.transport + 8, ours.is_ipv6, true, &mut Packet::default());
    }

    let Ok(SlicedPacket { net: Some(net), transport: Some(transport), .. }) =
        SlicedPacket::from_ethernet(frame)
    else {
        return;
    };
    let (ends, extension_headers, has_length) = match &net {
        NetSlice::Ipv4(ip) => {
            let ends = [ip.header().source_addr(), ip.header().destination_addr()];
            (ends.map(|end| end.to_bits().into()), 0, true)
        }
        NetSlice::Ipv6(ip) => {
            let ends = [ip.header().source_addr(), ip.header().destination_addr()];
            (
                ends.map(|end| end.to_bits()),
                ip.extensions().clone().into_iter().count(),
                ip.header().payload_length() != 0,
            )
        }
        NetSlice::Arp(_) => return,
    };
    // To a policy, AH is the protocol. The other two are malformed by design.
    if ours.protocol == AUTHENTICATION || extension_headers > 10 || !has_length {
        return;
    }
    assert_eq!(parsed, Parsed::Complete);
    let bits = |address: Address| u128::from(address.high) << 64 | u128::from(address.low);
    assert_eq!([ours.source, ours.destination].map(bits), ends);
    let ports = (ours.source_port, ours.destination_port);
    match transport {
        TransportSlice::Tcp(tcp) => {
            assert_eq!((ours.protocol, ports), (6, (tcp.source_port(), tcp.destination_port())));
            assert_eq!(ours.kind == Kind::Syn, tcp.syn() && !tcp.ack());
        }
        TransportSlice::Udp(udp) => {
            assert_eq!((ours.protocol, ports), (17, (udp.source_port(), udp.destination_port())))
        }
        TransportSlice::Icmpv4(icmp) => {
            assert_eq!((ours.protocol, ports.1.to_be_bytes()), (1, [icmp.type_u8(), icmp.code_u8()]))
        }
        TransportSlice::Icmpv6(icmp) => {
            assert_eq!((ours.protocol, ports.1.to_be_bytes()), (58, [icmp.type_u8(), icmp.code_u8()]))
        }
        _ => {}
    }
});
