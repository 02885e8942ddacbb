//! The one place where a failure becomes a gRPC status.

use std::collections::HashMap;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::image::{Failure, Reason};

const DOMAIN: &str = "imgmeta";

pub fn code(reason: Reason) -> Code {
    Code::from_i32(reason.code())
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let mut details =
            ErrorDetails::with_error_info(failure.reason.as_str(), DOMAIN, HashMap::new());
        if failure.retry_after.is_some() {
            details.set_retry_info(failure.retry_after);
        }
        Self::with_error_details(code(failure.reason), failure.message, details)
    }
}
