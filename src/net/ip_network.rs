//! An entry of an allow list: one IP address, or a network in CIDR notation.

use std::net::{IpAddr, Ipv6Addr};

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum IpNetworkError {
    #[error(
        r#"`{text}` is not an IP address or a network, such as "192.168.1.20" or "192.168.1.0/24""#
    )]
    Syntax { text: String },
    #[error(
        r#"`{text}` has host bits set; write "{address}" for one host, or "{network}" for its network"#
    )]
    HostBits {
        text: String,
        address: IpAddr,
        network: String,
    },
}

// An IPv4 network is held in its IPv4-mapped form, in which a dual-stack socket reports its peers.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline)]
pub(crate) struct IpNetwork {
    bits: u128,
    mask: u128,
}

impl IpNetwork {
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        let is_ipv4 = |bits| Ipv6Addr::from_bits(bits).to_ipv4_mapped().is_some();
        let bits = to_mapped_bits(address);
        bits & self.mask == self.bits && is_ipv4(bits) == is_ipv4(self.bits)
    }
}

fn to_mapped_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl TryFrom<String> for IpNetwork {
    type Error = IpNetworkError;

    fn try_from(text: String) -> Result<Self, IpNetworkError> {
        let parse_parts = |text: &str| {
            let (address, prefix) = text.split_once('/').unzip();
            let address: IpAddr = address.unwrap_or(text).parse().ok()?;
            let width: u32 = if address.is_ipv4() { 32 } else { 128 };
            let prefix_length = prefix.map_or(Ok(width), str::parse).ok()?;
            Some((address, prefix_length, width.checked_sub(prefix_length)?))
        };
        let Some((address, prefix_length, host_bit_count)) = parse_parts(text.trim()) else {
            return Err(IpNetworkError::Syntax { text });
        };
        let (bits, mask) = (
            to_mapped_bits(address),
            u128::MAX.unbounded_shl(host_bit_count),
        );
        if bits & mask != bits {
            let first_address = Ipv6Addr::from_bits(bits & mask).to_canonical();
            return Err(IpNetworkError::HostBits {
                text,
                address,
                network: format!("{first_address}/{prefix_length}"),
            });
        }
        Ok(Self { bits, mask })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_contains_exactly_the_addresses_of_its_prefix_and_family() {
        for (network, address, expected) in [
            ("192.0.2.20", "192.0.2.20", true),
            ("192.0.2.20", "192.0.2.21", false),
            (" 192.0.2.0/25 ", "192.0.2.127", true),
            ("192.0.2.0/25", "192.0.2.128", false),
            ("192.0.2.0/24", "::ffff:192.0.2.9", true),
            ("0.0.0.0/0", "203.0.113.1", true),
            ("0.0.0.0/0", "2001:db8::1", false),
            ("::/0", "2001:db8::1", true),
            ("::/0", "203.0.113.1", false),
            ("2001:db8::/64", "2001:db8::1", true),
            ("2001:db8::/64", "2001:db8:0:1::1", false),
        ] {
            let parsed = IpNetwork::try_from(network.to_owned()).unwrap();
            let actual = parsed.contains(address.parse().unwrap());
            assert_eq!(actual, expected, "{address} in {network}");
        }
    }

    #[test]
    fn an_invalid_or_ambiguous_entry_is_an_error() {
        let get_error = |text: &str| {
            IpNetwork::try_from(text.to_owned())
                .unwrap_err()
                .to_string()
        };
        for text in [
            "",
            "hmi",
            "192.0.2.*",
            "192.0.2.0/",
            "192.0.2.0/33",
            "192.0.2.1:502",
        ] {
            assert!(get_error(text).contains("is not an IP address"), "{text}");
        }
        assert!(get_error("192.0.2.20/24").contains(r#""192.0.2.0/24" for its network"#));
    }
}
