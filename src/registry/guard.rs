//! Keeps addresses that tenants choose away from the node and the daemon's own pod.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

use crate::support::proxy::Proxies;

/// Instance metadata and pod identity services that lie outside the link-local ranges:
/// Alibaba's, Azure's, AWS's two and Google's.
const METADATA: [IpAddr; 5] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

/// The address is one that a tenant's image may not make the daemon dial.
#[derive(Debug, thiserror::Error)]
#[error("it is a loopback, link-local or metadata address")]
pub struct Blocked;

fn is_blocked(address: IpAddr) -> bool {
    match address {
        _ if METADATA.contains(&address) => true,
        // Linux routes 0.0.0.0 to the host itself.
        IpAddr::V4(v4) => {
            v4.is_loopback() || v4.is_link_local() || v4.octets()[0] == 0 || v4.is_broadcast()
        }
        IpAddr::V6(v6) => match v6.segments() {
            // IPv4 in disguise: mapped, compatible (which takes in :: and ::1), or through NAT64.
            [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                is_blocked(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
            }
            _ => v6.is_unicast_link_local(),
        },
    }
}

/// Whether a tenant could as well have fetched `response` from outside the cluster's network. Behind
/// a proxy, nothing says where it came from.
pub fn is_from_public_address(url: &Url, response: &reqwest::Response) -> bool {
    matches!(Proxies::from_env().for_url(url), Ok(None))
        && response.remote_addr().is_some_and(|peer| is_public(peer.ip()))
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        address if is_blocked(address) => false,
        // Shared address space, the range for benchmarks and class E are all used for pods.
        IpAddr::V4(v4) => {
            !v4.is_private()
                && !matches!(
                    v4.octets(),
                    [100, 64..=127, ..] | [198, 18 | 19, ..] | [224..=255, ..]
                )
        }
        IpAddr::V6(v6) => matches!(v6.segments(), [0x2000..=0x3fff, ..]),
    }
}

/// What can be told without DNS, which is all there is to go on behind a proxy.
pub fn check_literal(url: &Url) -> Result<(), Blocked> {
    let blocked = match url.host() {
        Some(Host::Ipv4(address)) => is_blocked(address.into()),
        Some(Host::Ipv6(address)) => is_blocked(address.into()),
        Some(Host::Domain(_)) => is_loopback(url),
        None => true,
    };
    if blocked { Err(Blocked) } else { Ok(()) }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => {
            name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
        }
        None => false,
    }
}

/// Filters the very addresses that are then dialled, so a name cannot change its answer in between.
pub struct GuardedResolver;

impl Resolve for GuardedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses = permitted(tokio::net::lookup_host((name.as_str(), 0)).await?)?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

fn permitted(resolved: impl Iterator<Item = SocketAddr>) -> Result<Vec<SocketAddr>, Blocked> {
    let addresses: Vec<_> = resolved.filter(|address| !is_blocked(address.ip())).collect();
    if addresses.is_empty() { Err(Blocked) } else { Ok(addresses) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(host: &str) -> bool {
        check_literal(&format!("https://{host}/v2/").parse().unwrap()).is_ok()
    }

    #[test]
    fn local_and_metadata_addresses_are_blocked_however_spelled() {
        for host in [
            "127.0.0.1",
            "127.9.9.9:5000",
            "2130706433",
            "0x7f.1",
            "0177.0.0.1",
            "0.0.0.0",
            "localhost",
            "LOCALHOST.",
            "a.localhost",
            "[::1]",
            "[::]",
            "[::ffff:127.0.0.1]",
            "169.254.169.254",
            "[::ffff:169.254.169.254]",
            "[64:ff9b::a9fe:a9fe]",
            "[fe80::1]",
            "[fd00:ec2::254]",
            "100.100.100.200",
        ] {
            assert!(!passes(host), "{host}");
        }
    }

    #[test]
    fn private_ranges_and_names_pass() {
        for host in [
            "10.0.0.5:5000",
            "172.16.0.1",
            "192.168.1.1",
            "[fd12::1]",
            "reg.example",
            "localhost.example",
        ] {
            assert!(passes(host), "{host}");
        }
    }

    #[test]
    fn only_an_address_that_the_internet_routes_is_public() {
        let is = |address: &str| is_public(address.parse().unwrap());
        for address in ["203.0.114.1", "100.128.0.1", "::ffff:203.0.114.1", "2600:1f18::1"] {
            assert!(is(address), "{address}");
        }
        for address in [
            "10.0.0.5",
            "172.31.0.1",
            "192.168.1.1",
            "100.64.0.1",
            "198.19.0.1",
            "240.0.0.1",
            "127.0.0.1",
            "168.63.129.16",
            "::ffff:10.0.0.5",
            "64:ff9b::a00:5",
            "fd12::1",
        ] {
            assert!(!is(address), "{address}");
        }
    }

    #[test]
    fn only_the_permitted_addresses_of_a_name_are_dialled() {
        let addresses =
            |list: &[&str]| list.iter().map(|a| a.parse().unwrap()).collect::<Vec<SocketAddr>>();
        let mixed = addresses(&["169.254.169.254:0", "10.0.0.5:0", "[::1]:0"]);
        assert_eq!(permitted(mixed.into_iter()).unwrap(), addresses(&["10.0.0.5:0"]));
        assert!(permitted(addresses(&["127.0.0.1:0"]).into_iter()).is_err());
    }

    #[tokio::test]
    async fn a_name_that_resolves_to_loopback_is_blocked() {
        let error = GuardedResolver.resolve("localhost".parse().unwrap()).await.err().unwrap();
        assert!(error.is::<Blocked>(), "{error}");
    }
}
