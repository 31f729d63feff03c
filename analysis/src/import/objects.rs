//! Finding the other firewalls' objects in files: in documents, lists, ConfigMaps and Talos's resources.

use std::cell::LazyCell;

use indexmap::IndexMap;
use rolewall_policy::api::{ExpandedSize, Product, find_foreign_kind};
use rolewall_policy::diagnostic::Source;

use super::findings::Findings;
use super::tree::{Result, Tree, Value};

const CALICO_KINDS: &str =
    "GlobalNetworkPolicy GlobalNetworkSet NetworkSet HostEndpoint Tier Profile FelixConfiguration IPPool";
const TALOS_KINDS: &str = "NetworkRuleConfig NetworkDefaultActionConfig KubeNetworkConfig ResolverConfig";
/// The kind that we give a Talos machine config, which has none.
pub const MACHINE_CONFIG: &str = "MachineConfig";
/// The `metadata.type` of what `talosctl get machineconfig` prints.
const TALOS_RESOURCE: &str = "MachineConfigs.config.talos.dev";

pub struct Object {
    pub product: Product,
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub tree: Tree,
}

pub fn read(sources: &[Source], findings: &mut Findings) -> Result<Vec<Object>> {
    let mut reader = Reader { objects: Vec::new(), size: ExpandedSize::default(), findings };
    for source in sources {
        reader.size.admit(source)?;
        let lines = LazyCell::new(|| source.text.lines().collect::<Vec<_>>());
        let line = |number: u64| lines.get(number as usize - 1).copied().unwrap_or_default();
        for document in Tree::documents(source, &|line, column| (line, column))? {
            reader.collect(document, None, Some(&line))?;
        }
    }
    Ok(reader.objects)
}

/// The objects of one kind. One replaces an earlier one of its name, as it would if both were applied.
pub fn of_kind<'a>(
    objects: impl IntoIterator<Item = &'a Object>,
    kind: &str,
    findings: &mut Findings,
) -> Vec<&'a Object> {
    let mut latest = IndexMap::new();
    for object in objects.into_iter().filter(|object| object.kind == kind) {
        if let Some(Object { tree: Tree { file, line, .. }, name, .. }) = latest.insert(&object.name, object)
        {
            findings.warn(&object.tree, format!("{kind} {name:?} replaces the one at {file}:{line}"));
        }
    }
    latest.into_values().collect()
}

struct Reader<'a> {
    objects: Vec<Object>,
    size: ExpandedSize,
    findings: &'a mut Findings,
}

/// Gives a line of the file by its number.
type Lines<'a> = &'a dyn Fn(u64) -> &'a str;

impl Reader<'_> {
    /// The items of a typed list may leave their `list`'s version and kind out. `lines` is `None` in a nested text.
    fn collect(&mut self, mut tree: Tree, list: Option<[&str; 2]>, lines: Option<Lines<'_>>) -> Result<()> {
        // calicoctl reads and prints bare lists.
        if let Value::List(items) = tree.value {
            return items.into_iter().try_for_each(|item| self.collect(item, list, lines));
        }
        let text = |path: &[&str]| tree.at(path).and_then(|field| field.text().ok());
        if let Some(lines) = lines.filter(|_| text(&["metadata", "type"]) == Some(TALOS_RESOURCE)) {
            return self.collect_resource(tree, lines);
        }
        let api_version =
            text(&["apiVersion"]).or(list.map(|[version, _]| version)).unwrap_or_default().to_owned();
        let is_machine = tree.get("machine").or(tree.get("cluster")).is_some();
        let kind = text(&["kind"]).or(list.map(|[_, kind]| kind)).or(is_machine.then_some(MACHINE_CONFIG));
        let kind = kind.unwrap_or_default().to_owned();
        let name = text(&["metadata", "name"]).or(text(&["name"])).unwrap_or_default().to_owned();

        if let Some(of) = kind.strip_suffix("List")
            && let Some(items) = tree.take("items")
        {
            return if items.is_blank() {
                Ok(())
            } else {
                self.collect(items, Some([&api_version, of]), lines)
            };
        }
        if let Some(product) = product_of(&api_version, &kind) {
            if name.is_empty() && product != Product::Talos {
                return Err(tree.error(format!("the {kind} has no metadata.name; add it")));
            }
            if kind != MACHINE_CONFIG {
                self.fill_in_defaults(&mut tree);
            }
            self.objects.push(Object { product, api_version, kind, name, tree });
        } else if find_foreign_kind(&format!("kind: {kind}")).is_some() {
            // It may be a deny, so it cannot be skipped.
            return Err(tree.error(format!("{kind} has the unknown apiVersion {api_version:?}; correct it")));
        } else if kind.is_empty() {
            self.findings.warn(&tree, "skipped a document that has no kind");
        } else if !(kind == "ConfigMap" && lines.map_or(Ok(false), |lines| self.unpack(&tree, lines))?) {
            self.findings.warn(&tree, format!("skipped {kind} {name:?}, which is no part of a host policy"));
        }
        Ok(())
    }

    /// Reads the config that a Talos resource has under `spec`, which is text or fields, depending on the release.
    fn collect_resource(&mut self, mut resource: Tree, lines: Lines<'_>) -> Result<()> {
        if resource.at(&["metadata", "id"]).is_some_and(|id| id.text() == Ok("persistent")) {
            self.findings.warn(&resource, "skipped the config for the next boot, which may not be in force");
            return Ok(());
        }
        match resource.take("spec") {
            Some(spec @ Tree { value: Value::Text(_), .. }) => self.collect_text(&spec, lines),
            Some(spec) => self.collect(spec, None, None),
            None => resource.need("spec").map(drop),
        }
    }

    /// Reads the policies that a ConfigMap holds, as Cluster API's add-ons do. Returns whether there were any.
    fn unpack(&mut self, config_map: &Tree, lines: Lines<'_>) -> Result<bool> {
        let mut has_policies = false;
        for (_, entry) in config_map.get("data").map_or(Ok(&[][..]), Tree::fields)? {
            if entry.text().is_ok_and(|text| find_foreign_kind(text).is_some()) {
                self.collect_text(entry, lines)?;
                has_policies = true;
            }
        }
        Ok(has_policies)
    }

    /// Reads the documents that a field holds as text.
    fn collect_text(&mut self, field: &Tree, lines: Lines<'_>) -> Result<()> {
        let source = Source { name: field.file.to_string(), text: field.text()?.into() };
        self.size.admit(&source).map_err(|error| field.error(error.message))?;
        // Only a literal block keeps its lines in the file.
        let is_block = lines(field.line).trim_end().trim_end_matches(['-', '+']).ends_with('|');
        let indent = lines(field.line + 1).bytes().take_while(|&byte| byte == b' ').count() as u64;
        let locate = |line, column| match is_block {
            true => (field.line + line, indent + column),
            false => (field.line, field.column),
        };
        Tree::documents(&source, &locate)?.into_iter().try_for_each(|tree| self.collect(tree, None, None))
    }

    /// Replaces each value `${NAME:=default}` of a template, as clusterctl and Flux do when NAME is not set.
    fn fill_in_defaults(&mut self, tree: &mut Tree) {
        match &mut tree.value {
            Value::Null => {}
            Value::List(items) => items.iter_mut().for_each(|item| self.fill_in_defaults(item)),
            Value::Map(fields) => fields.iter_mut().for_each(|(_, field)| self.fill_in_defaults(field)),
            Value::Text(text) => {
                let variable = text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
                let parts = variable.and_then(|inner| inner.split_once(":=").or(inner.split_once(":-")));
                let Some((name, default)) = parts else { return };
                let message =
                    format!("took the default {default:?} for {name}; fill in the template if yours differs");
                *text = default.into();
                self.findings.warn(tree, message);
            }
        }
    }
}

fn product_of(api_version: &str, kind: &str) -> Option<Product> {
    let is_among = |kinds: &str| kinds.split(' ').any(|known| known == kind);
    match api_version {
        "cilium.io/v2" if kind == "CiliumClusterwideNetworkPolicy" => Some(Product::Cilium),
        "projectcalico.org/v3" | "crd.projectcalico.org/v1" if is_among(CALICO_KINDS) => {
            Some(Product::Calico)
        }
        "v1alpha1" if is_among(TALOS_KINDS) => Some(Product::Talos),
        "" if kind == MACHINE_CONFIG => Some(Product::Talos),
        _ => None,
    }
}
