//! A spec's requests and limits of memory and storage, with their defaults.

use hibernal_api::{Amount, DEFAULT_MEMORY_LIMIT, DEFAULT_SCRATCH_LIMIT, Failure, WasmOperatorSpec};

/// In bytes, and in cores. What is not requested is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizes {
    pub memory_request: u64,
    pub memory_limit: u64,
    pub storage_request: u64,
    pub storage_limit: u64,
    pub cpu_request: f64,
}

impl Sizes {
    pub fn of(spec: &WasmOperatorSpec) -> Result<Self, Failure> {
        let invalid =
            |field: &str, cause: &dyn std::fmt::Display| Failure::invalid_spec(format!("spec.{field}: {cause}"));
        let read = |field: &str, amount: Option<&Amount>| {
            amount.map_or(Ok(0.0), Amount::value_or_zero).map_err(|error| invalid(field, &error))
        };
        let pair = |name: &str, request: &Option<Amount>, limit: &Option<Amount>, default: u64| {
            let field = format!("resources.requests.{name}");
            let request = read(&field, request.as_ref())?.ceil() as u64;
            let limit = limit.as_ref().map(Amount::value).transpose();
            match limit
                .map_err(|error| invalid(&format!("resources.limits.{name}"), &error))?
                .map(|it| it.ceil() as u64)
            {
                Some(limit) if limit < request => Err(invalid(&field, &"it is above the limit")),
                limit => Ok((request, limit.unwrap_or(default.max(request)))),
            }
        };

        let mut scratch = DEFAULT_SCRATCH_LIMIT;
        for size in spec.volumes.iter().filter_map(|volume| volume.empty_dir.as_ref()?.size_limit.as_ref()) {
            scratch =
                scratch.saturating_add(read("volumes[].emptyDir.sizeLimit", Some(&size.0.as_str().into()))? as u64);
        }
        let (requests, limits) = (spec.resources.requests.clone().unwrap_or_default(), &spec.resources.limits);
        let (memory_request, memory_limit) = pair("memory", &requests.memory, &limits.memory, DEFAULT_MEMORY_LIMIT)?;
        let (storage_request, storage_limit) =
            pair("ephemeral-storage", &requests.ephemeral_storage, &limits.ephemeral_storage, scratch)?;
        let cpu_request = read("resources.requests.cpu", requests.cpu.as_ref())?;
        Ok(Self { memory_request, memory_limit, storage_request, storage_limit, cpu_request })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn sizes(resources: Value) -> Result<Sizes, Failure> {
        let volumes = json!([{"name": "a", "emptyDir": {"sizeLimit": "4Mi"}}]);
        Sizes::of(&serde_json::from_value(json!({"module": {}, "resources": resources, "volumes": volumes})).unwrap())
    }

    #[test]
    fn a_limit_that_is_not_given_covers_what_is_asked_for() {
        let sizes = sizes(json!({"requests": {"memory": "1Gi", "cpu": 0}})).unwrap();
        assert_eq!((sizes.memory_limit, sizes.storage_limit, sizes.cpu_request), (1 << 30, 20 << 20, 0.0));
    }

    #[test]
    fn a_bad_amount_is_named_by_its_field() {
        for (resources, field) in [
            (json!({"requests": {"memory": "2Mi"}, "limits": {"memory": "1Mi"}}), "requests.memory: it is above"),
            (json!({"requests": {"cpu": "lots"}}), "requests.cpu"),
            (json!({"limits": {"ephemeral-storage": 0}}), "limits.ephemeral-storage"),
        ] {
            let message = sizes(resources).unwrap_err().message;
            assert!(message.starts_with(&format!("spec.resources.{field}")), "{message}");
        }
    }
}
