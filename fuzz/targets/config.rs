//! Loading any text returns a validated config or a report, without a panic.

#![no_main]

use std::sync::LazyLock;

use tagferry::config::Loader;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Restricted to an empty directory, so that a generated config reads no file and no variable.
    static LOADER: LazyLock<Loader> = LazyLock::new(|| {
        let loader = Loader::new(&tempfile::tempdir().unwrap().keep().join("tagferry.toml"));
        loader.to_restricted(&loader.load("").unwrap())
    });
    if let Err(report) = LOADER.load(text) {
        assert!(!report.to_string().is_empty());
    }
});
