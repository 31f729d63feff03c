//! Reading the packets that our rules send to nflog.

use std::io;

use anyhow::{Context, Result};
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigFlags, ConfigMode, PacketNla, Timeout, ULogMessage};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rolewall_datapath::frame::{Frame, IPV6};
use rolewall_datapath::packet::{Packet, Parsed};
use rolewall_datapath::sample::{Sample, Topic};
use rolewall_policy::plan::Hook;

use crate::dataplane::counts::topic_name;
use crate::dataplane::nftables::ruleset::{GROUP, SPOOFED_PREFIXES};
use crate::host::Netlink;

/// The kernel copies this much of each packet, which is enough for the headers.
const COPIED_BYTES: u32 = 256;
/// The socket's buffer has room for the bursts of all sampling rates at once.
const BUFFER_BYTES: usize = 4 << 20;

/// A sample, and the hooks that it may be from, the likeliest first. `None` stands for the usual ones.
pub type Logged = (Sample, &'static [Option<Hook>]);

pub struct Log {
    netlink: Netlink,
    next_number: u32,
}

impl Log {
    /// Binds our nflog group. Only one socket in a network namespace can, and only with CAP_NET_ADMIN.
    pub fn open() -> io::Result<Self> {
        let settings = vec![
            ConfigCmd::Bind.into(),
            ConfigFlags::SEQ.into(),
            ConfigMode::new_packet(COPIED_BYTES).into(),
            // The kernel batches packets until this timeout, which is in hundredths of a second.
            Timeout::new(1).into(),
        ];
        let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, GROUP);
        let netlink = Netlink::open(libc::NETLINK_NETFILTER)?;
        netlink.make_room(BUFFER_BYTES)?;
        netlink.change(&NetfilterMessage::new(header, ULogMessage::Config(settings)))?;
        Ok(Self { netlink, next_number: 0 })
    }

    /// Appends the waiting samples to `samples`, and returns how many were lost on the way. They have no slot.
    pub fn drain(&mut self, samples: &mut Vec<Logged>) -> Result<u64> {
        let mut lost = 0;
        for message in self.netlink.notifications::<NetfilterMessage>().context("cannot read nflog")? {
            let NetfilterMessageInner::ULog(ULogMessage::Packet(attributes)) = message.inner else {
                continue;
            };
            let (mut topic, mut flags, mut bytes) = (None, 0, &[][..]);
            let (mut arrived_on, mut leaves_by) = (None, None);
            for attribute in &attributes {
                match attribute {
                    PacketNla::Prefix(prefix) => {
                        let prefixes = Topic::ALL
                            .map(|topic| (topic, topic_name(topic)))
                            .into_iter()
                            .chain(SPOOFED_PREFIXES);
                        topic = prefixes.into_iter().find(|(_, known)| known.as_bytes() == prefix.to_bytes());
                    }
                    PacketNla::IfIndexInDev(index) => arrived_on = Some(*index),
                    PacketNla::IfIndexOutDev(index) => leaves_by = Some(*index),
                    PacketNla::Payload(payload) => bytes = payload,
                    PacketNla::Seq(number) => {
                        lost += u64::from(number.saturating_sub(self.next_number));
                        self.next_number = number.wrapping_add(1);
                    }
                    _ => {}
                }
            }
            let mut packet = Packet::default();
            if bytes.parse(0, bytes.bare_ethertype() == IPV6, false, &mut packet) != Parsed::Complete {
                flags |= Sample::IS_MALFORMED;
            }
            let Some(prefix @ (topic, _)) = topic else { continue };
            let hooks: &[_] = match (leaves_by.is_some(), arrived_on.is_some()) {
                _ if SPOOFED_PREFIXES.contains(&prefix) => &[Some(Hook::Spoofed)],
                (true, true) => &[None, Some(Hook::PodToOtherNode)],
                (true, false) => &[None, Some(Hook::HostToOtherNode)],
                (false, _) => &[None, Some(Hook::PodToOwnNode), Some(Hook::Translated)],
            };
            flags |= leaves_by.map_or(0, |_| Sample::IS_EGRESS);
            samples
                .push((Sample::new(&packet, topic, flags, 0, leaves_by.or(arrived_on).unwrap_or(0)), hooks));
        }
        Ok(lost)
    }
}
