//! Message headers, packed into one shared buffer so that cloning them does not allocate.

use std::fmt;

use bytes::Bytes;

/// Ordered name-value pairs; a name may repeat.
///
/// The packed form is a sequence of postcard string pairs, which the store writes to disk.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Headers(Bytes);

impl Headers {
    pub fn from_packed(packed: Bytes) -> Self {
        Self(packed)
    }

    pub fn as_packed(&self) -> &Bytes {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (pair, tail) = postcard::take_from_bytes(rest).ok()?;
            rest = tail;
            Some(pair)
        })
    }

    /// The first value of `name`, compared case-insensitively.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find_map(|(header_name, value)| {
            header_name.eq_ignore_ascii_case(name).then_some(value)
        })
    }

    /// A builder that starts with these headers.
    pub fn to_builder(&self) -> HeadersBuilder {
        HeadersBuilder(self.0.to_vec())
    }
}

impl<N: AsRef<str>, V: AsRef<str>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut builder = HeadersBuilder::default();
        for (name, value) in pairs {
            builder.push(name.as_ref(), value.as_ref());
        }
        builder.build()
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[derive(Default)]
pub struct HeadersBuilder(Vec<u8>);

impl HeadersBuilder {
    pub fn push(&mut self, name: &str, value: &str) -> &mut Self {
        self.0 = postcard::serialize_with_flavor(&(name, value), std::mem::take(&mut self.0))
            .expect("writing to a Vec cannot fail");
        self
    }

    pub fn build(&mut self) -> Headers {
        Headers(std::mem::take(&mut self.0).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preserves_order_and_duplicates_and_lookup_is_case_insensitive() {
        let pairs = [("Tag", "a"), ("Tag", ""), ("Content-Type", "text/ü")];
        let headers: Headers = pairs.into_iter().collect();
        assert_eq!(headers.iter().collect::<Vec<_>>(), pairs);
        assert_eq!(headers.get("content-type"), Some("text/ü"));
        assert_eq!(headers.get("missing"), None);
    }
}
