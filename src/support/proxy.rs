//! The proxy variables, read as Go reads them, since the node's runtime is a Go program.

use std::{env, net::IpAddr, sync::LazyLock};

use ipnet::IpNet;
use url::{Host, Url};

const SOCKS_PORT: u16 = 1080;

/// `HTTP_PROXY` may have come from a request's header.
#[derive(Debug, thiserror::Error)]
#[error("HTTP_PROXY is not used while REQUEST_METHOD is set, since a CGI client could have set it")]
pub struct UnsafeProxy;

/// The proxy variables, read as Go reads them.
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    exemptions: Vec<Exemption>,
    is_cgi: bool,
}

/// One entry of `NO_PROXY`. An empty port stands for any.
enum Exemption {
    Everything,
    Range(IpNet),
    Address { address: IpAddr, port: String },
    Domain { name: String, with_itself: bool, port: String },
}

impl Proxies {
    pub fn from_env() -> &'static Self {
        static PROXIES: LazyLock<Proxies> =
            LazyLock::new(|| Proxies::read(|name| env::var(name).unwrap_or_default()));
        &PROXIES
    }

    fn read(variable: impl Fn(&str) -> String) -> Self {
        let in_either_case = |name: &str| {
            let values = [variable(name), variable(&name.to_ascii_lowercase())];
            values.into_iter().find(|value| !value.is_empty())
        };
        let proxy = |name| {
            let proxy = parse_proxy(&in_either_case(name)?);
            if proxy.is_none() {
                // The value may hold a password.
                tracing::warn!(variable = name, "the proxy's address is not a URL, and is ignored");
            }
            proxy
        };
        let no_proxy = in_either_case("NO_PROXY").unwrap_or_default().to_lowercase();
        Self {
            http: proxy("HTTP_PROXY"),
            https: proxy("HTTPS_PROXY"),
            exemptions: no_proxy.split(',').filter_map(Exemption::parse).collect(),
            is_cgi: !variable("REQUEST_METHOD").is_empty(),
        }
    }

    /// `None` is a direct connection.
    pub fn for_url(&self, url: &Url) -> Result<Option<&Url>, UnsafeProxy> {
        let proxy = match url.scheme() {
            "https" => &self.https,
            _ if self.is_cgi && self.http.is_some() => return Err(UnsafeProxy),
            _ => &self.http,
        };
        Ok(proxy.as_ref().filter(|_| !self.is_exempt(url)))
    }

    fn is_exempt(&self, url: &Url) -> bool {
        let (name, address) = match url.host() {
            Some(Host::Domain(name)) => (name, None),
            Some(Host::Ipv4(address)) => ("", Some(IpAddr::V4(address))),
            Some(Host::Ipv6(address)) => ("", Some(address.to_canonical())),
            None => return true,
        };
        let own_port = url.port_or_known_default().unwrap_or_default().to_string();
        let has_port = |port: &str| port.is_empty() || port == own_port;
        let applies = |exemption: &Exemption| match exemption {
            Exemption::Everything => true,
            Exemption::Range(range) => address.is_some_and(|address| range.contains(&address)),
            Exemption::Address { address: exempt, port } => {
                address == Some(*exempt) && has_port(port)
            }
            Exemption::Domain { name: domain, with_itself, port } => {
                let is_within =
                    |rest: &str| rest.ends_with('.') || (*with_itself && rest.is_empty());
                name.strip_suffix(domain).is_some_and(is_within) && has_port(port)
            }
        };
        name == "localhost"
            || address.is_some_and(|address| address.is_loopback())
            || self.exemptions.iter().any(applies)
    }
}

fn parse_proxy(text: &str) -> Option<Url> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "https" => "https",
        // Go leaves every name to a SOCKS proxy, which reqwest does only under this scheme.
        "socks5" | "socks5h" => "socks5h",
        _ => "http",
    };
    let mut url = Url::parse(&format!("{scheme}://{rest}")).ok().filter(Url::has_host)?;
    if url.port_or_known_default().is_none() {
        url.set_port(Some(SOCKS_PORT)).ok()?;
    }
    Some(url)
}

impl Exemption {
    fn parse(entry: &str) -> Option<Self> {
        let entry = entry.trim();
        if entry == "*" {
            return Some(Self::Everything);
        }
        if let Ok(range) = entry.parse() {
            return Some(Self::Range(range));
        }
        let (host, port) = split_host_and_port(entry).unwrap_or((entry, ""));
        let port = port.to_owned();
        if let Ok(address) = host.parse::<IpAddr>() {
            return Some(Self::Address { address: address.to_canonical(), port });
        }
        let below = host.strip_prefix("*.").or_else(|| host.strip_prefix('.'));
        let name = below.unwrap_or(host);
        let name = match name.is_ascii() {
            true => name.to_owned(),
            false => idna::domain_to_ascii(name).ok()?,
        };
        (!host.is_empty()).then_some(Self::Domain { name, with_itself: below.is_none(), port })
    }
}

/// `None` without a port. An IPv6 address has one only behind brackets.
fn split_host_and_port(entry: &str) -> Option<(&str, &str)> {
    match entry.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once("]:"),
        None => entry.split_once(':').filter(|(_, port)| !port.contains(':')),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(variables: &[(&str, &str)]) -> Proxies {
        Proxies::read(|name| {
            variables.iter().find(|(set, _)| *set == name).map_or("", |(_, value)| value).into()
        })
    }

    fn route(variables: &[(&str, &str)], url: &str) -> Option<String> {
        proxies(variables).for_url(&url.parse().unwrap()).unwrap().map(Url::to_string)
    }

    fn is_direct(no_proxy: &str, host: &str) -> bool {
        route(&[("HTTPS_PROXY", "p.test"), ("NO_PROXY", no_proxy)], &format!("https://{host}"))
            .is_none()
    }

    #[test]
    fn a_name_covers_itself_and_what_is_below_it() {
        for entry in ["corp.test", " CORP.test ", "a.test,,corp.test"] {
            assert!(is_direct(entry, "corp.test") && is_direct(entry, "r.corp.test:5000"));
            assert!(!is_direct(entry, "notcorp.test") && !is_direct(entry, "corp.test.example"));
        }
        assert!(is_direct("bücher.test", "xn--bcher-kva.test"));
        assert!(!is_direct("", "corp.test") && !is_direct("a.test corp.test", "corp.test"));
    }

    #[test]
    fn a_leading_dot_or_star_and_dot_covers_only_what_is_below() {
        for entry in [".corp.test", "*.corp.test"] {
            assert!(is_direct(entry, "r.corp.test:5000") && !is_direct(entry, "corp.test"));
        }
        assert!(!is_direct("*corp.test", "r.corp.test"));
    }

    #[test]
    fn an_entry_with_a_port_covers_that_port_alone() {
        for host in ["r.corp.test", "10.0.0.5", "[fd00::5]"] {
            assert!(is_direct(&format!("{host}:5000"), &format!("{host}:5000")), "{host}");
            assert!(is_direct(&format!("{host}:443"), host), "{host}");
            assert!(!is_direct(&format!("{host}:5001"), &format!("{host}:5000")), "{host}");
        }
        assert!(!is_direct(":5000", "r.corp.test:5000"));
    }

    #[test]
    fn addresses_are_covered_by_a_star_a_range_or_themselves_and_never_by_a_suffix() {
        for entry in ["*", "a.test, *", "10.0.0.0/8", "10.9.9.9/8", "10.0.0.5", "::ffff:10.0.0.5"] {
            assert!(is_direct(entry, "10.0.0.5:5000"), "{entry}");
        }
        assert!(is_direct("fd00::/8", "[fd00::5]") && is_direct("fd00:0::5", "[fd00::5]:5000"));
        for entry in ["0.5", ".5", ".", "10.0.0.*", "10.1.0.0/16"] {
            assert!(!is_direct(entry, "10.0.0.5"), "{entry}");
        }
    }

    #[test]
    fn loopback_is_never_proxied() {
        for host in ["localhost:5000", "127.9.9.9", "[::1]", "[::ffff:127.0.0.1]"] {
            assert!(is_direct("", host), "{host}");
        }
        assert!(!is_direct("", "r.localhost"));
    }

    #[test]
    fn each_scheme_has_its_own_variable_and_upper_case_wins_unless_it_is_empty() {
        let set =
            [("HTTP_PROXY", "a"), ("http_proxy", "b"), ("HTTPS_PROXY", ""), ("https_proxy", "c")];
        assert_eq!(route(&set, "http://r.test").unwrap(), "http://a/");
        assert_eq!(route(&set, "https://r.test").unwrap(), "http://c/");
        assert_eq!(route(&[("HTTP_PROXY", "a"), ("ALL_PROXY", "a")], "https://r.test"), None);
    }

    #[test]
    fn a_proxy_is_http_unless_it_says_https_or_socks5() {
        for (written, expected) in [
            ("user:pass@p.test:3128", Some("http://user:pass@p.test:3128/")),
            ("HTTPS://p.test", Some("https://p.test/")),
            ("socks5://p.test", Some("socks5h://p.test:1080")),
            ("ftp://p.test:3128", Some("http://p.test:3128/")),
            ("http://p test", None),
        ] {
            assert_eq!(route(&[("HTTPS_PROXY", written)], "https://r.test").as_deref(), expected);
        }
    }

    #[test]
    fn http_proxy_is_refused_under_cgi() {
        let cgi = proxies(&[("HTTP_PROXY", "a"), ("HTTPS_PROXY", "a"), ("REQUEST_METHOD", "GET")]);
        assert!(cgi.for_url(&"http://r.test".parse().unwrap()).is_err());
        assert!(cgi.for_url(&"https://r.test".parse().unwrap()).unwrap().is_some());
    }
}
