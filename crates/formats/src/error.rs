//! What can be wrong with a model file.

use std::io;
use std::path::{Path, PathBuf};

/// The result of reading or writing a model file.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, told in one line that names the file, the place and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("{path}: {cause}")]
    Io {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The file ends before something that it describes.
    #[error(
        "{path} is cut off in {place}: expected at least {expected} bytes, found {actual}; download it again"
    )]
    CutOff {
        /// The file.
        path: PathBuf,
        /// What is incomplete.
        place: String,
        /// The size that the file must have, as far as can be known.
        expected: u64,
        /// The size that it has.
        actual: u64,
    },
    /// The file breaks the rules of its format.
    #[error("{path}: {problem}")]
    Invalid {
        /// The file.
        path: PathBuf,
        /// The place and the cause.
        problem: String,
    },
    /// A tensor's shape, type and bytes disagree.
    #[error("tensor {} {problem}", quoted(name))]
    Tensor {
        /// The tensor.
        name: String,
        /// The disagreement.
        problem: String,
    },
    /// No weight type has this name.
    #[error("unknown weight type {}", quoted(.0))]
    UnknownType(String),
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(path: &Path, problem: impl ToString) -> Self {
        Self::Invalid { path: path.into(), problem: problem.to_string() }
    }

    /// Turns the system's errors into errors that name `path`.
    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn cut_off(path: &Path, place: impl ToString, expected: u64, actual: usize) -> Self {
        Self::CutOff { path: path.into(), place: place.to_string(), expected, actual: actual as u64 }
    }

    /// Explains a file that is something other than the `format` its name promises.
    pub(crate) fn wrong_format(path: &Path, contents: &[u8], format: &str) -> Self {
        let text = contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(contents).trim_ascii_start();
        let found = match text {
            [] => "it is empty; download it again",
            [b'<', ..] => "it is an HTML page; download the file itself, not the page about it",
            [b'{', ..] => "it is JSON text, perhaps a server's error message",
            [b'P', b'K', 3, 4, ..] => "it is a ZIP archive, perhaps a PyTorch checkpoint",
            [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
            [b'l', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => "it is in the retired GGML format",
            _ if text.starts_with(b"version https://git-lfs") => {
                "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
            }
            _ if contents.get(8..10) == Some(b"{\"") => {
                "it is a safetensors file; name the folder that holds it and its config.json"
            }
            _ => "it does not begin like one",
        };
        Self::invalid(path, format!("not a {format} file ({} bytes): {found}", contents.len()))
    }
}

/// Text from a file, made fit for a one-line message: quoted, escaped and short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
