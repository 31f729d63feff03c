//! `rolewall init`, which prints a ready policy from a profile and its add-ons.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use jiff::{SignedDuration, Timestamp};
use rolewall_analysis::profiles::{ADDONS, BuiltIn, Definition, PROFILES, Recipe};
use rolewall_policy::api::Mode;

use crate::output::{print, print_warning};

const UNTIL_EXPIRY: SignedDuration = SignedDuration::from_hours(24);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The kind of cluster
    #[arg(value_parser = one_of(PROFILES))]
    profile: BuiltIn,
    /// Open what one more component needs; may be repeated
    #[arg(long = "with", value_name = "ADDON", value_delimiter = ',', value_parser = one_of(ADDONS))]
    addons: Vec<BuiltIn>,
    /// Add addresses to a role; may be repeated
    #[arg(long = "role", value_name = "NAME=CIDR,..")]
    roles: Vec<Definition>,
    /// Add addresses to a network; may be repeated
    #[arg(long = "network", value_name = "NAME=CIDR,..")]
    networks: Vec<Definition>,
    /// Drop nothing, and count what would be dropped
    #[arg(long)]
    audit: bool,
}

fn one_of(all: &'static [BuiltIn]) -> impl TypedValueParser<Value = BuiltIn> {
    let described =
        |file: &BuiltIn| PossibleValue::new(file.name).help(file.description().unwrap_or_default());
    PossibleValuesParser::new(all.iter().map(described))
        .try_map(|name| all.iter().copied().find(|file| file.name == name).ok_or("it is not built in"))
}

pub fn run(Arguments { profile, addons, roles, networks, audit }: Arguments) -> Result<ExitCode> {
    let (mode, expires) = (if audit { Mode::Audit } else { Mode::Enforce }, Timestamp::now() + UNTIL_EXPIRY);
    let recipe = Recipe { profile, addons, roles, networks, mode, expires };
    let (policy, warnings) = recipe.write().map_err(|error| anyhow!(error))?;
    warnings.iter().for_each(|warning| print_warning(warning));
    print(policy.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
