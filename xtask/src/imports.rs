//! Finding cycles among the `use` lines of a crate's modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// The modules that each module imports from, among its siblings. A folder's imports are all its files'.
type Imports = BTreeMap<String, BTreeSet<String>>;

pub fn check(sh: &Shell) -> Result<()> {
    let mut imports = Imports::new();
    for file in
        cmd!(sh, "git ls-files --cached --others --exclude-standard */src/*.rs").quiet().read()?.lines()
    {
        if let Ok(text) = sh.read_file(file) {
            add_file(&mut imports, file, &text);
        }
    }
    let cyclic: Vec<_> = imports.keys().filter(|module| imports_itself(&imports, module)).collect();
    ensure!(
        cyclic.is_empty(),
        "these modules import each other; move what they share below them: {cyclic:?}"
    );
    Ok(())
}

fn add_file(imports: &mut Imports, file: &str, text: &str) {
    let module = Path::new(file.trim_end_matches(".rs").trim_end_matches("/mod"));
    let root = module.ancestors().find(|folder| folder.ends_with("src"));
    let statements = text.split("\nuse ").skip(1).filter_map(|rest| Some(rest.split_once(';')?.0));
    for (start, path) in statements.filter_map(|statement| statement.split_once("::")) {
        let base = match start {
            "crate" => root,
            "super" => module.parent(),
            _ => None,
        };
        let Some(base) = base else { continue };
        let (prefix, names) = path.split_once('{').unwrap_or((path, ""));
        for name in names.trim_end_matches('}').split(',') {
            let target = base.join(prefix.replace("::", "/")).join(name.trim());
            // The two paths part at a pair of siblings.
            let shared = module.iter().zip(&target).take_while(|(ours, theirs)| ours == theirs).count();
            let sibling = |path: &Path| {
                let parts: Vec<_> = path.iter().map(|part| part.to_string_lossy()).collect();
                Some(parts.get(..=shared)?.join("/"))
            };
            if let (Some(from), Some(to)) = (sibling(module), sibling(&target)) {
                imports.entry(from).or_default().insert(to);
            }
        }
    }
}

fn imports_itself(imports: &Imports, module: &str) -> bool {
    let mut reached = BTreeSet::new();
    let mut unvisited = vec![module];
    while let Some(next) = unvisited.pop() {
        let imported = imports.get(next).into_iter().flatten().map(String::as_str);
        unvisited.extend(imported.filter(|&imported| reached.insert(imported)));
    }
    reached.contains(module)
}
