//! `rolewall init`, which prints a ready policy from a profile and its add-ons.

mod discovery;
mod inventory;

use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use jiff::{SignedDuration, Timestamp};
use rolewall_analysis::profiles::{ADDONS, BuiltIn, Definition, PROFILES, Recipe};
use rolewall_policy::api::Mode;
use rolewall_policy::diagnostic::printable;
use rolewall_sources::kubernetes::Kubeconfig;
use rolewall_sources::runtime::block_on;

use self::discovery::Given;
use self::inventory::Inventory;
use crate::output::{print, print_aside, print_warning};

const UNTIL_EXPIRY: SignedDuration = SignedDuration::from_hours(24);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The kind of cluster [default: read the cluster, and print a policy for it in Audit mode]
    #[arg(value_parser = one_of(PROFILES))]
    profile: Option<BuiltIn>,
    /// Open what one more component needs; may be repeated
    #[arg(long = "with", value_name = "ADDON", value_delimiter = ',', value_parser = one_of(ADDONS))]
    addons: Vec<BuiltIn>,
    /// Add addresses, CIDRs or ranges to a role; may be repeated
    #[arg(long = "role", value_name = "NAME=CIDR,..")]
    roles: Vec<Definition>,
    /// Add addresses, CIDRs or ranges to a network; may be repeated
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

pub fn run(
    Arguments { profile, addons, roles, networks, audit }: Arguments,
    kubeconfig: &Kubeconfig,
) -> Result<ExitCode> {
    let (mode, expires) = (if audit { Mode::Audit } else { Mode::Enforce }, Timestamp::now() + UNTIL_EXPIRY);
    let recipe = match profile {
        Some(profile) => Recipe { profile, addons, roles, networks, mode, expires },
        None => {
            let read = block_on(async { Inventory::read(&kubeconfig.connect().await?).await });
            let inventory =
                read.context("cannot read the cluster; to do without it, name a profile, such as kubeadm")?;
            let (recipe, notes) = discovery::recipe(&inventory, Given { addons, roles, networks }, expires)?;
            notes.iter().for_each(|note| print_aside(&printable(note)));
            recipe
        }
    };
    let (policy, warnings) = recipe.write().map_err(|error| anyhow!(error))?;
    warnings.iter().for_each(|warning| print_warning(warning));
    print(policy.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
