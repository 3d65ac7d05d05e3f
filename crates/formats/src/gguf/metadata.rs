//! The key-value section of a GGUF header.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{FromValue, Value};
use crate::{Error, Result, quoted};

/// Keys and values, with getters whose errors name the file and the key.
///
/// ```no_run
/// let metadata = ridge_formats::Gguf::read_metadata("model.gguf")?;
/// let tokens: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
/// let first: Option<u32> = metadata.get("tokenizer.ggml.bos_token_id")?;
/// # Ok::<(), ridge_formats::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    path: PathBuf,
    values: BTreeMap<String, Value>,
}

impl Metadata {
    /// No keys yet; errors will name `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), values: BTreeMap::new() }
    }

    /// The file that this came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The value of an optional key. One of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let wrong_type = || self.error(key, &format!("should be {}, but is {value}", T::DESCRIPTION));
        value.to().map(Some).ok_or_else(wrong_type)
    }

    /// The value of a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// The value of a key, whatever its type.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    /// Every key and value, in the order of the keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.values.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Sets a key and returns its former value. An array is made by collecting an iterator into a [`Value`].
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.values.insert(key.into(), value.into())
    }

    /// Drops the keys that `keep` rejects.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.values.retain(|key, _| keep(key));
    }

    /// An error that reads "FILE: key KEY `problem`".
    pub fn error(&self, key: &str, problem: &str) -> Error {
        Error::invalid(&self.path, format!("key {} {problem}", quoted(key)))
    }
}
