//! Blanking the unread fields of `kubectl get nodes`, as parsing them would take most of a command's time.

/// The bulky fields of a Node's `status`.
const UNREAD: [&str; 5] = ["allocatable", "capacity", "conditions", "images", "nodeInfo"];

/// How `kubectl` starts the `status` of a list's item in YAML and in JSON, and how far it indents its fields.
const LAYOUTS: [(&str, usize); 2] = [("  status:", 4), ("            \"status\": {", 16)];

/// Empties the lines inside the unread fields, so that all others keep their positions. `None` if the
/// text has no such lines, as when it is not laid out as `kubectl` does it.
pub fn skim_nodes(text: &str) -> Option<String> {
    let (mut kept, mut status_depth, mut is_unread) = (String::new(), None, false);
    for line in text.split_inclusive('\n') {
        let body = line.trim_start_matches(' ');
        let (indent, body) = (line.len() - body.len(), body.trim_end());
        let is_inside_field = status_depth.is_some_and(|depth| {
            body.is_empty() || indent > depth || indent == depth && body.starts_with("- ")
        });
        if !is_inside_field {
            if status_depth != Some(indent) {
                status_depth =
                    LAYOUTS.iter().find(|(start, _)| *start == line.trim_end()).map(|layout| layout.1);
            }
            // A field that has a value on its own line is left whole.
            let field = body.trim_matches(['"', ':', ' ', '[', '{']);
            is_unread = status_depth.is_some() && UNREAD.contains(&field);
        }
        kept += if is_inside_field && is_unread { "\n" } else { line };
    }
    (kept.len() < text.len()).then_some(kept)
}
