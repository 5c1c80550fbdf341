//! Has the host make a webhook's certificate where cert-manager would only have made a self-signed one.

use hibernal_api::INJECT_CA;
use hibernal_bundle::Manifest;
use serde_json::{Value, json};

use super::operator::Operator;
use super::{items, pod, text};

const GROUP: &str = "cert-manager.io";
/// The annotations by which an object asks for the authority of a Certificate, and of a Secret.
const INJECT_FROM: [&str; 2] = ["cert-manager.io/inject-ca-from", "cert-manager.io/inject-ca-from-secret"];

/// `output` has what becomes of each of `objects`, and null for one that is left out.
pub fn replace(operator: &mut Operator, objects: &[Manifest], output: &mut [Value], keep_cert_manager: bool) {
    let of_kind = |kind| objects.iter().enumerate().filter(move |(_, object)| object.is(GROUP, kind));
    for (place, certificate) in of_kind("Certificate") {
        let spec = &certificate.value()["spec"];
        let volume = items(&operator.spec["volumes"]).position(|volume| holds(volume, &spec["secretName"]));
        let Some(volume) = volume.filter(|_| operator.is_beside(certificate)) else { continue };
        let namespace = operator.namespace.clone();
        let is_injected = |object: &Manifest| {
            INJECT_FROM.iter().zip([certificate.name(), text(&spec["secretName"])]).any(|(key, name)| {
                let source = text(&object.value()["metadata"]["annotations"][key]).split_once('/');
                source.is_some_and(|source| source.1 == name && (namespace.is_empty() || source.0 == namespace))
            })
        };
        let is_issuer = |issuer: &Manifest| operator.is_beside(issuer) && names(&spec["issuerRef"], issuer);
        let issuer =
            of_kind("Issuer").find(|(_, issuer)| is_issuer(issuer) && issuer.value()["spec"]["selfSigned"].is_object());

        let mut other_pods =
            objects.iter().enumerate().filter(|(at, _)| *at != operator.place).filter_map(|(_, it)| pod::of(it));
        let is_replaceable = !keep_cert_manager
            && serves(operator, spec)
            && items(&operator.spec["volumes"][volume]["secret"]["items"]).all(|item| item["key"] == item["path"])
            && !other_pods.any(|pod| items(&pod["spec"]["volumes"]).any(|volume| holds(volume, &spec["secretName"])))
            && !objects.iter().any(|object| object.kind() == "APIService" && is_injected(object));
        let Some((issuer_place, issuer)) = issuer.filter(|_| is_replaceable) else {
            operator
                .notes
                .push(format!("it mounts the Secret of {certificate}, so cert-manager must run in the cluster"));
            continue;
        };

        let volume = &mut operator.spec["volumes"][volume];
        *volume = json!({"name": volume["name"], "servingCertificate": {}});
        output[place] = Value::Null;
        operator
            .notes
            .push(format!("left out {certificate}: the host makes and renews it, unless you add --keep-cert-manager"));
        if !output.iter().any(|object| object["kind"] == "Certificate" && names(&object["spec"]["issuerRef"], issuer)) {
            output[issuer_place] = Value::Null;
            operator.notes.push(format!("left out {issuer}: nothing here uses it any more"));
        }
        for (object, output) in
            objects.iter().zip(&mut *output).filter(|(object, output)| is_injected(object) && output.is_object())
        {
            if let Some(annotations) = output["metadata"]["annotations"].as_object_mut() {
                annotations.retain(|key, _| !INJECT_FROM.contains(&key.as_str()));
            }
            if object.is_definition() && matches!(output["metadata"]["labels"], Value::Null | Value::Object(_)) {
                output["metadata"]["labels"][INJECT_CA] = "true".into();
            }
        }
    }
}

fn holds(volume: &Value, secret: &Value) -> bool {
    secret.is_string() && volume["secret"]["secretName"] == *secret
}

fn names(reference: &Value, issuer: &Manifest) -> bool {
    reference["name"] == issuer.name() && matches!(text(&reference["kind"]), "" | "Issuer")
}

/// Whether a Certificate is for the operator's Services, and for nothing else.
fn serves(operator: &Operator, certificate: &Value) -> bool {
    let is_own = |name: &Value| {
        let service = text(name).split('.').next();
        items(&operator.spec["network"]["listen"]).any(|listen| listen["service"].as_str() == service)
    };
    items(&certificate["dnsNames"]).count() > 0 && items(&certificate["dnsNames"]).all(is_own)
}
