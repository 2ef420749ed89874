//! The built-in Modbus device profiles.

macro_rules! include_profiles {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../config/profiles/", $name, ".toml")))),*]
    };
}

/// The name and TOML text of each profile in `config/profiles`.
pub const BUILT_IN_PROFILES: &[(&str, &str)] = include_profiles![
    "eastron-sdm120",
    "eastron-sdm630",
    "huawei-sun2000",
    "schneider-iem3000",
    "sunspec-inverter"
];
