//! Embeds the chart's profiles and add-ons, so that `rolewall init` and the chart share their files.

use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for folder in ["profiles", "addons"] {
        let path = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../deploy/chart").join(folder);
        println!("cargo::rerun-if-changed={}", path.display());
        let mut entries = Vec::new();
        for entry in fs::read_dir(path)? {
            let file = entry?.path();
            let name = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".yaml"));
            if let Some(name) = name.filter(|name| !name.starts_with('.')) {
                entries.push(format!("BuiltIn {{ name: {name:?}, text: {:?} }}", fs::read_to_string(&file)?));
            }
        }
        entries.sort();
        fs::write(Path::new(&env::var("OUT_DIR")?).join(folder), format!("&[{}]", entries.join(",")))?;
    }
    Ok(())
}
