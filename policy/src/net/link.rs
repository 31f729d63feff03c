//! The names of links, and the globs by which a rule's `interfaces` chooses among them.

use std::fmt;
use std::net::IpAddr;

use glob::Pattern;

use crate::limits::MAX_NAME_PATTERNS;

/// The kernel's limit, which leaves room for the closing zero.
pub const MAX_LINK_NAME: usize = 15;

pub type LinkName = arrayvec::ArrayString<MAX_LINK_NAME>;

/// Some globs. nftables cannot run a glob, so each is spelt out as patterns, and every backend goes by those.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinkGlobs {
    pub globs: Vec<String>,
    pub patterns: Vec<NamePattern>,
}

/// The names that have given bytes at given places.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NamePattern {
    /// `None` is any one byte.
    pub bytes: Vec<Option<u8>>,
    /// Whether more bytes may follow.
    pub is_prefix: bool,
}

impl NamePattern {
    pub fn matches(&self, name: &str) -> bool {
        let has_length = name.len() == self.bytes.len() || self.is_prefix && name.len() > self.bytes.len();
        has_length
            && self.bytes.iter().zip(name.bytes()).all(|(wanted, byte)| wanted.is_none_or(|it| it == byte))
    }
}

impl LinkGlobs {
    pub fn add(&mut self, glob: &str) -> Result<(), String> {
        if let Some(fix) = mistake_in(glob) {
            return Err(format!("{glob:?} is not a link's name or a glob; {fix}"));
        }
        let (mut starts, mut rest) = (vec![Vec::new()], glob.trim_end_matches('*'));
        while !rest.is_empty() && !starts.is_empty() {
            let choices;
            (choices, rest) =
                first_choices(rest).ok_or_else(|| format!("{glob:?} has a [ that is not closed"))?;
            let longer =
                starts.iter().flat_map(|start| choices.iter().map(|more| [&start[..], more].concat()));
            starts = longer.filter(|start| start.len() <= MAX_LINK_NAME).collect();
            if self.patterns.len() + starts.len() > MAX_NAME_PATTERNS {
                return Err(format!(
                    "{glob:?} takes the rule past the limit of {MAX_NAME_PATTERNS} forms of name; use ? in place \
                     of [...], and * only at the end"
                ));
            }
        }
        if starts.is_empty() {
            return Err(format!("{glob:?} matches no link; a link's name has at most {MAX_LINK_NAME} bytes"));
        }
        self.patterns
            .extend(starts.into_iter().map(|bytes| NamePattern { bytes, is_prefix: glob.ends_with('*') }));
        self.globs.push(glob.into());
        Ok(())
    }

    pub fn matches(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    pub fn match_every_name(&self) -> bool {
        self.patterns.iter().any(|pattern| pattern.is_prefix && matches!(pattern.bytes[..], [] | [None]))
    }
}

/// How to mend an entry that other tools would read in another way. As a glob it would match nothing, or the opposite.
fn mistake_in(glob: &str) -> Option<&'static str> {
    if ["any", "all"].contains(&glob.to_ascii_lowercase().as_str()) {
        Some("for every link, leave interfaces out")
    } else if glob.starts_with('!') {
        Some("list the links that the rule is for, or put an earlier rule on the one to leave out")
    } else if glob.contains("[^") {
        Some("write [!0] for any character but 0")
    } else if glob.parse::<IpAddr>().is_ok() {
        Some("write the name of the link that has this address, or put the address in \"to\"")
    } else if glob.is_empty()
        || glob.contains(|c: char| !c.is_ascii_graphic() || r"/:,^$|+@(){}\".contains(c))
    {
        Some("write it like eth0 or \"wg*\"")
    } else {
        None
    }
}

/// Returns all that the first part of a glob in ASCII can stand for, and the rest of the glob.
fn first_choices(glob: &str) -> Option<(Vec<Vec<Option<u8>>>, &str)> {
    Some(match glob.chars().next()? {
        '*' => ((0..MAX_LINK_NAME).map(|length| vec![None; length]).collect(), glob.trim_start_matches('*')),
        '?' => (vec![vec![None]], &glob[1..]),
        '[' => {
            let (class, rest) = glob.split_at(glob.find(']')? + 1);
            let class = Pattern::new(class).ok()?;
            let members = (b'!'..=b'~').filter(|&byte| class.matches(&char::from(byte).to_string()));
            (members.map(|byte| vec![Some(byte)]).collect(), rest)
        }
        plain => (vec![vec![Some(plain as u8)]], &glob[1..]),
    })
}

impl fmt::Display for LinkGlobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.globs.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_patterns_match_what_their_glob_does() {
        let names =
            ["e", "eth", "eth0", "eth10", "eth0.100", "enp1s0f0", "enp1s0f1", "wg0", "fifteen-bytes-0"];
        for glob in
            ["eth0", "eth*", "eth?", "eth?*", "*0", "en*f[01]", "*th*", "eth[0-9]", "[!e]*", "*.*", "?"]
        {
            let mut globs = LinkGlobs::default();
            globs.add(glob).unwrap();
            for name in names {
                assert_eq!(
                    globs.matches(name),
                    Pattern::new(glob).unwrap().matches(name),
                    "{glob} and {name}"
                );
            }
        }
    }

    #[test]
    fn a_glob_that_cannot_work_is_refused() {
        let of_other_tools =
            ["any", "!eth0", "eth+", "eth[^0]", "^eth.*", "eth0|eth1", "eth0@if5", "eth{0}", "10.0.0.1"];
        let broken = ["", "eth0 eth1", "eth0,eth1", "eth[0", "sixteen-bytes-00", "*a*b*c*d"];
        for glob in of_other_tools.into_iter().chain(broken) {
            assert!(LinkGlobs::default().add(glob).is_err(), "{glob}");
        }
    }
}
