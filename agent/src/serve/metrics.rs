//! A report as Prometheus metrics.

use std::fmt;

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use rolewall_policy::Lifeline;

use crate::report::{CounterReport, Culprit, Report};

type Labels<'a> = Vec<(&'static str, &'a str)>;

pub fn render(report: Report) -> Result<String> {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(report));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

impl Collector for Report {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut out = Families(encoder);
        let dropped = || self.counters.iter().filter(|counter| counter.reason.is_some() && !counter.audited);
        let audited = self.counters.iter().filter(|counter| counter.audited).map(|c| (labels(c), c.packets));
        let allowed = || self.counters.iter().filter(|counter| counter.reason.is_none());
        out.counter("dropped_packets", "Packets dropped.", dropped().map(|c| (labels(c), c.packets)))?;
        out.counter("dropped_bytes", "IP bytes dropped.", dropped().map(|c| (labels(c), c.bytes)))?;
        out.counter("audited_packets", "Packets that Audit policies would have dropped.", audited)?;
        out.counter(
            "allowed_packets",
            "Packets that a rule allowed.",
            allowed().map(|c| (labels(c), c.packets)),
        )?;
        out.counter(
            "allowed_bytes",
            "IP bytes that a rule allowed.",
            allowed().map(|c| (labels(c), c.bytes)),
        )?;

        let from_members = self.counters.iter().filter_map(|c| Some((labels(c), c.member_packets?)));
        out.counter(
            "member_dropped_packets",
            "Packets from nodes that were dropped on a cluster port.",
            from_members,
        )?;

        let flag = |value: bool| f64::from(u8::from(value));
        let interfaces =
            self.interfaces.iter().map(|i| vec![("interface", &*i.name), ("backend", i.backend.name())]);
        out.gauge("interface_info", "Each uplink and its backend.", interfaces.map(|labels| (labels, 1.0)))?;
        out.gauge(
            "enforcing",
            "1 if the kernel holds the policy on every uplink.",
            [(vec![], flag(self.enforcing))],
        )?;
        out.gauge(
            "revision_info",
            "A digest of the policies in force.",
            [(vec![("revision", &*self.revision)], 1.0)],
        )?;

        let modes = [("Enforce", self.dropping), ("Audit", self.auditing)];
        out.gauge(
            "mode",
            "1 if some policy is in a mode.",
            modes.map(|(mode, has)| (vec![("mode", mode)], flag(has))),
        )?;
        let lost = self
            .lost_events
            .iter()
            .map(|lost| (vec![("kind", &*lost.kind), ("cause", &lost.cause)], lost.count));
        out.counter("lost_events", "Packets that the log, monitor or suggest did not get.", lost)?;
        let cuts = [("Enforce", &self.lockouts), ("Audit", &self.audited_lockouts)].into_iter().flat_map(
            |(mode, cut)| {
                Lifeline::ALL.map(|lifeline| {
                    (vec![("lifeline", lifeline.name()), ("mode", mode)], flag(cut.contains(&lifeline)))
                })
            },
        );
        out.gauge("lockout", "1 while a change is refused for cutting a lifeline, or would be.", cuts)?;
        out.gauge("idle", "1 if the cluster has no policy.", [(vec![], flag(self.idle))])?;

        let watches =
            || self.watches.iter().map(|(resource, watch)| (vec![("resource", &**resource)], watch));
        out.gauge(
            "api_up",
            "1 while a resource is being watched.",
            watches().map(|(l, watch)| (l, flag(watch.up))),
        )?;
        out.counter(
            "api_errors",
            "Failed lists and lost watches.",
            watches().map(|(l, watch)| (l, watch.errors)),
        )?;
        let tables = || self.flow_tables.iter().map(|table| (vec![("table", &*table.name)], table));
        out.gauge("flows", "Live flows in a table.", tables().map(|(l, table)| (l, table.flows as f64)))?;
        out.gauge(
            "flow_capacity",
            "Room in a table.",
            tables().map(|(l, table)| (l, table.capacity as f64)),
        )?;

        let roles = || self.roles.iter().map(|role| (vec![("role", &*role.name)], role));
        out.gauge(
            "role_members",
            "Nodes that have a role.",
            roles().map(|(l, role)| (l, role.members as f64)),
        )?;
        out.gauge("role_held", "1 if this node has a role.", roles().map(|(l, role)| (l, flag(role.held))))?;

        let source = |culprit: Culprit| vec![("source", culprit.name())];
        let rejected =
            Culprit::ALL.map(|culprit| (source(culprit), flag(self.rejected.contains_key(&culprit))));
        out.gauge("rejected", "1 while the newest input from a source is not in force.", rejected)?;
        let rejections = self.rejections.iter().map(|(&culprit, &count)| (source(culprit), count));
        out.counter("rejections", "Inputs that were not put in force.", rejections)?;
        out.counter("updates", "Times that policies or Nodes were read anew.", [(vec![], self.updates)])?;
        out.counter("applies", "Times that a state was put in the kernel.", [(vec![], self.applies)])?;
        out.counter("repairs", "Times that a lost hook or table was put back.", [(vec![], self.repairs)])?;
        out.gauge("last_apply_seconds", "How long the last apply took.", [(vec![], self.last_apply_seconds)])
    }
}

fn labels(counter: &CounterReport) -> Labels<'_> {
    let rule =
        [("policy", &*counter.policy), ("rule", &counter.rule), ("direction", counter.direction.name())];
    rule.into_iter().chain(counter.reason.map(|reason| ("reason", reason.name()))).collect()
}

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn counter<'l>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'l>, u64)>,
    ) -> fmt::Result {
        let name = format!("rolewall_{name}");
        let mut family = self.0.encode_descriptor(&name, help, None, MetricType::Counter)?;
        samples.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => family.encode_counter::<Labels<'_>, _, u64>(&value, None),
            false => family.encode_family(&labels)?.encode_counter::<Labels<'_>, _, u64>(&value, None),
        })
    }

    fn gauge<'l>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'l>, f64)>,
    ) -> fmt::Result {
        let name = format!("rolewall_{name}");
        let mut family = self.0.encode_descriptor(&name, help, None, MetricType::Gauge)?;
        samples.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => family.encode_gauge(&value),
            false => family.encode_family(&labels)?.encode_gauge(&value),
        })
    }
}
