//! Taking "not found" for an answer.

use std::io;

/// `None` if the file, the pin or the kernel's object does not exist.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
