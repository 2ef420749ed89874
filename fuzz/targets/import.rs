//! Fuzzes the register map importer. It must not panic, and imported points must be exportable.

#![no_main]

use tagferry::connectors::modbus::import::{
    Addressing, ImportOptions, export_csv, import_register_map,
};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    for addressing in [None, Some(Addressing::ZeroBased), Some(Addressing::Modicon)] {
        let options = ImportOptions {
            addressing,
            ..ImportOptions::default()
        };
        if let Ok(imported) = import_register_map(file, &options) {
            export_csv(&imported.points).unwrap();
        }
    }
});
