//! A right that RBAC has refused, as the API server words it.

use serde_json::{Value, json};

use crate::Identity;

/// Far above any real name, and a bound on what an operator can make the host keep.
const MAX_FIELD_BYTES: usize = 320;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Right {
    pub(crate) verb: String,
    /// With its subresource, if any.
    pub(crate) resource: String,
    pub(crate) group: String,
    /// Empty for the whole cluster.
    pub(crate) namespace: String,
}

impl Right {
    /// Reads the body of a 403, in JSON or Protobuf. Gives the right, and the name of the object that it was wanted for.
    /// Gives nothing if admission refused the request, or if it acted as someone else.
    pub(crate) fn refused(body: &[u8], identity: &Identity) -> Option<(Self, String)> {
        let text = String::from_utf8_lossy(body).replace("\\\"", "\"");
        let (object, rest) = text.split_once(&format!(" is forbidden: User \"{}\" cannot ", identity.user_name()))?;
        let (verb, rest) = rest.split_once(" resource \"")?;
        let (resource, rest) = rest.split_once("\" in API group \"")?;
        let (group, rest) = rest.split_once('"')?;
        let namespace = rest.strip_prefix(" in the namespace \"").and_then(|rest| rest.split('"').next());
        let name = object.strip_suffix('"').and_then(|object| object.rsplit('"').next());
        let fields = [verb, resource, group, namespace.unwrap_or_default(), name.unwrap_or_default()];
        let [verb, resource, group, namespace, name] = fields.map(str::to_owned);
        let is_short = fields.iter().all(|field| field.len() <= MAX_FIELD_BYTES);
        is_short.then_some((Self { verb, resource, group, namespace }, name))
    }

    /// An operator does its work without Events.
    pub(crate) fn is_dispensable(&self) -> bool {
        self.resource == "events" && !matches!(&*self.verb, "get" | "list" | "watch")
    }

    /// The question whether the operator has this right by now.
    pub(crate) fn review(&self, name: &str) -> Value {
        let Self { verb, group, namespace, .. } = self;
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((&self.resource, ""));
        json!({"spec": {"resourceAttributes": {
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": namespace, "name": name,
        }}})
    }

    /// What is refused, and the rule that would allow it.
    pub(crate) fn describe(&self, identity: &Identity) -> String {
        let Self { verb, resource, group, namespace } = self;
        let (place, role) = match namespace.as_str() {
            "" => ("cluster-wide".to_owned(), "a ClusterRole"),
            name => (format!("in the namespace {name:?}"), "a Role there"),
        };
        // What lists in order to cache goes on to watch.
        let verbs = if matches!(&**verb, "list" | "watch") { "list, watch" } else { verb };
        let rule = format!("{{apiGroups: [{group:?}], resources: [{resource}], verbs: [{verbs}]}}");
        format!(
            "the ServiceAccount {identity} may not {verb} {resource} {place}; bind it to {role} with the rule {rule}"
        )
    }
}

/// Whether a request is for the cluster's objects. Anyone may ask what the server has, and what they may do.
pub(crate) fn needs_right(path: &str) -> bool {
    match path.splitn(6, '/').collect::<Vec<_>>()[..] {
        ["", "apis", "authorization.k8s.io" | "authentication.k8s.io", ..] => false,
        ["", "api", _, resource, ..] | ["", "apis", _, _, resource, ..] => !resource.is_empty(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(message: &str) -> Option<(String, String)> {
        let identity = Identity { namespace: "a".into(), service_account: "b".into() };
        let message = message.replace("OWN", &identity.user_name());
        let [json, protobuf] = [json!({"message": message}).to_string(), format!("k8s\0\n\x0c{message}\"\tForbidden")]
            .map(|body| Right::refused(body.as_bytes(), &identity));
        assert_eq!(json, protobuf);
        json.map(|(right, name)| (right.describe(&identity), name))
    }

    #[test]
    fn a_refusal_gives_its_right_and_the_rule_for_it() {
        let list = r#"pods is forbidden: User "OWN" cannot list resource "pods" in API group "" at the cluster scope"#;
        let rule =
            r#"bind it to a ClusterRole with the rule {apiGroups: [""], resources: [pods], verbs: [list, watch]}"#;
        assert_eq!(
            described(list),
            Some((format!("the ServiceAccount a/b may not list pods cluster-wide; {rule}"), "".into()))
        );
        let patch = r#"pumps.a.test "p" is forbidden: User "OWN" cannot patch resource "pumps/status" in API group "a.test" in the namespace "c": RBAC: no"#;
        let (text, name) = described(patch).unwrap();
        assert!(text.contains(r#"may not patch pumps/status in the namespace "c""#) && name == "p", "{text}");
        assert_eq!(described(&list.replace("OWN", "another")), None);
        assert_eq!(described(r#"pods "p" is forbidden: exceeded quota"#), None);
    }

    #[test]
    fn discovery_and_reviews_need_no_right() {
        let free = ["/version", "/api/v1", "/apis/apps/v1/", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"];
        assert!(!free.into_iter().any(needs_right));
        assert!(["/api/v1/pods", "/apis/apps/v1/namespaces/a/deployments/b"].into_iter().all(needs_right));
    }
}
