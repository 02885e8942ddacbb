//! ECR's host names, and the API endpoint that issues tokens for each.

use crate::model::split_port;

const PUBLIC_HOSTS: [(&str, &str); 2] = [
    ("public.ecr.aws", "api.ecr-public.us-east-1.amazonaws.com"),
    ("ecr-public.aws.com", "ecr-public.us-east-1.api.aws"),
];

/// Each partition's registry domain, and for a dual-stack one the different domain of its API.
const DOMAINS: [(&str, Option<&str>); 9] = [
    ("amazonaws.com", None),
    ("amazonaws.com.cn", None),
    ("amazonaws.eu", None),
    ("c2s.ic.gov", None),
    ("sc2s.sgov.gov", None),
    ("cloud.adc-e.uk", None),
    ("csp.hci.ic.gov", None),
    ("on.aws", Some("api.aws")),
    ("on.amazonwebservices.com.cn", Some("api.amazonwebservices.com.cn")),
];

pub struct Service {
    pub signing_name: &'static str,
    pub target: &'static str,
    pub endpoint_variable: &'static str,
}

const PRIVATE: Service = Service {
    signing_name: "ecr",
    target: "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken",
    endpoint_variable: "AWS_ENDPOINT_URL_ECR",
};

const PUBLIC: Service = Service {
    signing_name: "ecr-public",
    target: "SpencerFrontendService.GetAuthorizationToken",
    endpoint_variable: "AWS_ENDPOINT_URL_ECR_PUBLIC",
};

pub struct Api<'a> {
    pub service: Service,
    pub region: &'a str,
    pub host: String,
}

impl<'a> Api<'a> {
    /// `None` for any name but an ECR registry's. A glob alone is too loose: AWS lets customers own
    /// names such as `123456789012.dkr.ecr.s3.amazonaws.com`, which is a bucket.
    pub fn of(registry: &'a str) -> Option<Self> {
        let (host, _) = split_port(registry);
        if let Some((_, api)) = PUBLIC_HOSTS.iter().find(|(public, _)| *public == host) {
            return Some(Self { service: PUBLIC, region: "us-east-1", host: (*api).into() });
        }
        let (account, rest) = host.split_once('.')?;
        let rest = rest.strip_prefix("dkr.").or_else(|| rest.strip_prefix("dkr-"))?;
        let (service, rest) = rest.split_once('.')?;
        let (region, domain) = rest.split_once('.')?;
        let (_, dual_stack) = DOMAINS.iter().find(|(known, _)| *known == domain)?;
        let is_account = account.len() == 12 && account.bytes().all(|b| b.is_ascii_digit());
        if !is_account || !matches!(service, "ecr" | "ecr-fips") || !is_region(region) {
            return None;
        }
        let host = match dual_stack {
            Some(domain) => format!("{service}.{region}.{domain}"),
            None => format!("api.{service}.{region}.{domain}"),
        };
        Some(Self { service: PRIVATE, region, host })
    }
}

/// Whether `glob` lies in a domain that has ECR registries.
pub fn is_ecr_domain(glob: &str) -> bool {
    let (glob, _) = split_port(glob);
    PUBLIC_HOSTS.iter().any(|(public, _)| crate::credentials::host_matches(glob, public))
        || DOMAINS.iter().any(|(domain, _)| glob.ends_with(&format!(".{domain}")))
}

/// Two words or more and a number, the first word short: `us-east-1`, `eusc-de-east-1`.
fn is_region(region: &str) -> bool {
    let is_word = |word: &&str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase());
    match &region.split('-').collect::<Vec<_>>()[..] {
        [words @ .., number] if words.len() >= 2 => {
            words[0].len() <= 4 && words.iter().all(is_word) && number.parse::<u8>().is_ok()
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_partition_has_its_own_api() {
        for (registry, expected) in [
            ("dkr.ecr.eu-west-1.amazonaws.com", "api.ecr.eu-west-1.amazonaws.com"),
            (
                "dkr.ecr-fips.us-gov-west-1.amazonaws.com",
                "api.ecr-fips.us-gov-west-1.amazonaws.com",
            ),
            ("dkr.ecr.cn-north-1.amazonaws.com.cn", "api.ecr.cn-north-1.amazonaws.com.cn"),
            ("dkr.ecr.eusc-de-east-1.amazonaws.eu", "api.ecr.eusc-de-east-1.amazonaws.eu"),
            ("dkr.ecr.us-iso-east-1.c2s.ic.gov", "api.ecr.us-iso-east-1.c2s.ic.gov"),
            ("dkr.ecr.us-isob-east-1.sc2s.sgov.gov", "api.ecr.us-isob-east-1.sc2s.sgov.gov"),
            ("dkr.ecr.eu-isoe-west-1.cloud.adc-e.uk", "api.ecr.eu-isoe-west-1.cloud.adc-e.uk"),
            ("dkr.ecr.us-isof-south-1.csp.hci.ic.gov", "api.ecr.us-isof-south-1.csp.hci.ic.gov"),
            ("dkr-ecr.us-east-1.on.aws", "ecr.us-east-1.api.aws"),
            ("dkr-ecr-fips.us-east-1.on.aws", "ecr-fips.us-east-1.api.aws"),
            (
                "dkr-ecr.cn-north-1.on.amazonwebservices.com.cn",
                "ecr.cn-north-1.api.amazonwebservices.com.cn",
            ),
        ] {
            let registry = format!("123456789012.{registry}");
            assert_eq!(Api::of(&registry).unwrap().host, expected);
            assert!(is_ecr_domain(&registry), "{registry}");
        }
    }

    #[test]
    fn look_alike_names_are_not_registries() {
        for host in [
            "123456789012.dkr.ecr.s3.amazonaws.com",
            "123456789012.dkr.ecr.s3-us-west-2.amazonaws.com",
            "123456789012.dkr.ecr.compute-1.amazonaws.com",
            "123456789012.dkr.ecr.us-east-1.amazonaws.com.example",
            "123456789012.dkr.ecr.us-east-1.s3.amazonaws.com",
            "12345678901x.dkr.ecr.us-east-1.amazonaws.com",
            "123456789012.dkr.ecrx.us-east-1.amazonaws.com",
            "xpublic.ecr.aws",
        ] {
            assert!(Api::of(host).is_none(), "{host}");
        }
    }
}
