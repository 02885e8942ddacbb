//! ECR's host names, and the endpoints of its API and of STS.

use crate::image::split_port;

/// Each with whether it is dual-stack.
const PUBLIC_HOSTS: [(&str, bool); 2] = [("public.ecr.aws", false), ("ecr-public.aws.com", true)];
const DUAL_STACK_DOMAINS: [&str; 2] = ["on.aws", "on.amazonwebservices.com.cn"];

/// How each partition's regions begin, its domain, and the domain of its dual-stack APIs.
const PARTITIONS: [[&str; 3]; 6] = [
    ["cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"],
    ["eusc-", "amazonaws.eu", "api.amazonwebservices.eu"],
    ["us-iso-", "c2s.ic.gov", "api.aws.ic.gov"],
    ["us-isob-", "sc2s.sgov.gov", "api.aws.scloud"],
    ["eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"],
    ["us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"],
];
const STANDARD_PARTITION: [&str; 3] = ["", "amazonaws.com", "api.aws"];

/// Which of a service's four endpoints to use.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Variant {
    pub fips: bool,
    pub dual_stack: bool,
}

impl Variant {
    pub fn sts_host(self, region: &str) -> String {
        // GovCloud's ordinary endpoint is its FIPS one.
        let is_plain = !self.fips || (region.starts_with("us-gov-") && !self.dual_stack);
        format!("{}.{region}.{}", if is_plain { "sts" } else { "sts-fips" }, self.domain(region))
    }

    fn domain(self, region: &str) -> &'static str {
        let partition = PARTITIONS.iter().find(|[prefix, ..]| region.starts_with(prefix));
        let [_, plain, dual_stack] = *partition.unwrap_or(&STANDARD_PARTITION);
        if self.dual_stack { dual_stack } else { plain }
    }
}

/// The names by which AWS knows private or public ECR.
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

/// ECR's API in one region.
pub struct EcrApi<'a> {
    pub service: Service,
    pub region: &'a str,
    /// What the registry's own name implies.
    variant: Variant,
}

impl<'a> EcrApi<'a> {
    /// `None` for any name but an ECR registry's. A glob alone is too loose: AWS lets customers own
    /// names such as `123456789012.dkr.ecr.s3.amazonaws.com`, which is a bucket.
    pub fn of(registry: &'a str) -> Option<Self> {
        let (host, _) = split_port(registry);
        if let Some(&(_, dual_stack)) = PUBLIC_HOSTS.iter().find(|(public, _)| *public == host) {
            let variant = Variant { fips: false, dual_stack };
            return Some(Self { service: PUBLIC, region: "us-east-1", variant });
        }
        let (account, rest) = host.split_once('.')?;
        let rest = rest.strip_prefix("dkr.").or_else(|| rest.strip_prefix("dkr-"))?;
        let (service, rest) = rest.split_once('.')?;
        let (region, domain) = rest.split_once('.')?;
        registry_domains().find(|known| *known == domain)?;
        let is_account = account.len() == 12 && account.bytes().all(|b| b.is_ascii_digit());
        if !is_account || !matches!(service, "ecr" | "ecr-fips") || !is_region(region) {
            return None;
        }
        let variant = Variant {
            fips: service == "ecr-fips",
            dual_stack: DUAL_STACK_DOMAINS.contains(&domain),
        };
        Some(Self { service: PRIVATE, region, variant })
    }

    /// FIPS and dual-stack each apply if the settings or the registry's name ask for it.
    pub fn host(&self, wanted: Variant) -> String {
        let variant = Variant {
            fips: wanted.fips || self.variant.fips,
            dual_stack: wanted.dual_stack || self.variant.dual_stack,
        };
        let (name, region) = (self.service.signing_name, self.region);
        let has_prefix = !variant.dual_stack || (variant.fips && name == PUBLIC.signing_name);
        let (prefix, suffix) =
            (if has_prefix { "api." } else { "" }, if variant.fips { "-fips" } else { "" });
        format!("{prefix}{name}{suffix}.{region}.{}", variant.domain(region))
    }
}

fn registry_domains() -> impl Iterator<Item = &'static str> {
    let partitions = PARTITIONS.into_iter().chain([STANDARD_PARTITION]);
    partitions.map(|[_, domain, _]| domain).chain(DUAL_STACK_DOMAINS)
}

/// Whether `glob` lies in a domain that has ECR registries.
pub fn is_ecr_domain(glob: &str) -> bool {
    let (glob, _) = split_port(glob);
    PUBLIC_HOSTS.iter().any(|(public, _)| crate::credentials::host_matches(glob, public))
        || registry_domains().any(|domain| glob.ends_with(&format!(".{domain}")))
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
            assert_eq!(EcrApi::of(&registry).unwrap().host(Variant::default()), expected);
            assert!(is_ecr_domain(&registry), "{registry}");
        }
    }

    /// The expected names are those of the endpoint rules in botocore 1.43.
    #[test]
    fn settings_choose_the_fips_and_dual_stack_endpoints() {
        let variants = [(true, false), (false, true), (true, true)];
        let variants = variants.map(|(fips, dual_stack)| Variant { fips, dual_stack });
        let ecr = |registry| variants.map(|variant| EcrApi::of(registry).unwrap().host(variant));
        let sts = |region| variants.map(|variant| variant.sts_host(region));
        assert_eq!(
            ecr("123456789012.dkr.ecr.us-east-1.amazonaws.com"),
            [
                "api.ecr-fips.us-east-1.amazonaws.com",
                "ecr.us-east-1.api.aws",
                "ecr-fips.us-east-1.api.aws"
            ]
        );
        assert_eq!(
            ecr("public.ecr.aws"),
            [
                "api.ecr-public-fips.us-east-1.amazonaws.com",
                "ecr-public.us-east-1.api.aws",
                "api.ecr-public-fips.us-east-1.api.aws"
            ]
        );
        assert_eq!(
            sts("us-gov-west-1"),
            [
                "sts.us-gov-west-1.amazonaws.com",
                "sts.us-gov-west-1.api.aws",
                "sts-fips.us-gov-west-1.api.aws"
            ]
        );
        assert_eq!(
            sts("us-isob-east-1"),
            [
                "sts-fips.us-isob-east-1.sc2s.sgov.gov",
                "sts.us-isob-east-1.api.aws.scloud",
                "sts-fips.us-isob-east-1.api.aws.scloud"
            ]
        );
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
            assert!(EcrApi::of(host).is_none(), "{host}");
        }
    }
}
