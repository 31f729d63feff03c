//! Tells a backend that cannot run on this host from a temporary failure.

use std::io;

pub enum Failure {
    /// The next try would fail in the same way, so another backend stands in.
    Unsupported(anyhow::Error),
    /// The host is short of something for now.
    Temporary(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let shortages = [libc::ENOMEM, libc::ENOBUFS, libc::EMFILE, libc::ENFILE, libc::EAGAIN, libc::EINTR];
        match error_number(&error).is_some_and(|number| shortages.contains(&number)) {
            true => Self::Temporary(error),
            false => Self::Unsupported(error),
        }
    }
}

/// The `errno` at the root of an error.
pub fn error_number(error: &anyhow::Error) -> Option<i32> {
    error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_is_temporary_and_a_refusal_is_not() {
        let failure = |number| {
            Failure::from(anyhow::Error::from(io::Error::from_raw_os_error(number)).context("cannot load"))
        };
        assert!(matches!(failure(libc::ENOMEM), Failure::Temporary(_)));
        assert!(matches!(failure(libc::EPERM), Failure::Unsupported(_)));
    }
}
