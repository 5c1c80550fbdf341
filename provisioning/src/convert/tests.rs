use super::*;

const WEBHOOK: &str = "
apiVersion: v1
kind: Service
metadata: {name: hook, namespace: shop}
spec: {selector: {app: a}, ports: [{port: 443, targetPort: https}]}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata: {name: own, namespace: shop}
spec: {selfSigned: {}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: serving, namespace: shop}
spec: {secretName: tls, dnsNames: [hook.shop.svc], issuerRef: {name: own}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: things.a.test, annotations: {cert-manager.io/inject-ca-from: shop/serving}}
";

fn deployment(name: &str, mut pod: Value, mut container: Value) -> Manifest {
    container["name"] = "manager".into();
    push(&mut pod["containers"], container);
    let spec = json!({"template": {"metadata": {"labels": {"app": "a"}}, "spec": pod}});
    let metadata = json!({"name": name, "namespace": "shop"});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}).try_into().unwrap()
}

fn module(deployment: Option<&str>) -> Module {
    Module { deployment: deployment.map(Into::into), source: json!({"url": "file:///a.wasm"}) }
}

/// The objects, the operator first, and the notes or the error as one text.
fn converted(pod: Value, container: Value, others: &str, choices: &Choices) -> Result<(Vec<Value>, String), String> {
    let mut objects = vec![deployment("a", pod, container)];
    objects.extend(parse_manifests_from(others.as_bytes(), Path::new("others")).unwrap());
    let outcome = convert(objects, &[module(Some("a"))], choices);
    outcome.map(|(objects, notes)| (objects, notes.join("\n"))).map_err(|error| format!("{error:#}"))
}

fn with_webhook(others: &str, choices: &Choices) -> (Vec<Value>, String) {
    let pod = json!({"volumes": [{"name": "certs", "secret": {"secretName": "tls"}}]});
    let container = json!({"ports": [{"name": "https", "containerPort": 9443}], "volumeMounts": [{"name": "certs", "mountPath": "/c"}]});
    converted(pod, container, others, choices).unwrap()
}

#[test]
fn a_container_becomes_a_spec_and_what_is_left_out_is_listed() {
    let pod = json!({
        "serviceAccountName": "a", "nodeSelector": {"kubernetes.io/os": "linux", "site": "7"}, "hostNetwork": false,
        "tolerations": [{"operator": "Exists"}], "affinity": {},
        "volumes": [{"name": "cache"}, {"name": "unused", "hostPath": {"path": "/"}}],
    });
    let container = json!({
        "command": ["/manager", "run"], "args": ["--to=https://user:secret@api.a.test/v1"], "envFrom": [{"secretRef": {"name": "s"}}],
        "env": [{"name": "M", "value": null, "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": 1}}}],
        "resources": {"limits": {"cpu": 0}, "requests": {"cpu": 0.1}}, "volumeMounts": [{"name": "cache", "mountPath": "/c"}],
        "ports": [{"name": "health", "containerPort": 81}, {"name": "metrics", "containerPort": 82}],
        "readinessProbe": {"httpGet": {"port": "health"}, "periodSeconds": 5}, "livenessProbe": {"grpc": {"port": 1}},
    });
    let (objects, notes) = converted(pod, container, "", &Choices::default()).unwrap();
    let expected = json!({
        "module": {"url": "file:///a.wasm"}, "serviceAccountName": "a", "nodeSelector": {"site": "7"},
        "args": ["run", "--to=https://user:secret@api.a.test/v1"], "envFrom": [{"secretRef": {"name": "s"}}],
        "env": [{"name": "M", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1"}}}],
        "resources": {"requests": {"cpu": 0.1}},
        "volumes": [{"name": "cache", "emptyDir": {}}], "volumeMounts": [{"name": "cache", "mountPath": "/c"}],
        "readinessProbe": {"httpGet": {"port": 81}, "periodSeconds": 5},
        "network": {"serviceName": "a", "listen": [{"port": 82, "name": "metrics", "metrics": true}]},
    });
    assert_eq!(objects[0]["spec"], expected);
    for said in [
        "tolerations",
        "livenessProbe",
        "the volume unused",
        "kubernetes.io/os",
        r#"{host: "api.a.test", ports: [443]}"#,
    ] {
        assert!(notes.contains(said), "{said} is not in {notes}");
    }
    assert!(!notes.contains("secret") && !notes.contains("affinity"), "{notes}");
}

#[test]
fn what_cannot_be_honoured_is_an_error_that_names_it() {
    let mounted = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [{"key": "gpu"}]}]}});
    for (pod, container, cause) in [
        (json!({"containers": [{"name": "proxy"}]}), json!({}), "proxy, manager; if it can do without"),
        (json!({"initContainers": [{"name": "setup"}]}), json!({}), "--drop-container setup"),
        (json!({"hostNetwork": true}), json!({}), "hostNetwork"),
        (json!({"hostAliases": [{"ip": "10.0.0.1"}]}), json!({}), "hostAliases"),
        (json!({"affinity": {"nodeAffinity": required}}), json!({}), "use nodeSelector"),
        (
            json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}),
            mounted.clone(),
            "no persistentVolumeClaim",
        ),
        (
            json!({"volumes": [{"name": "v", "projected": {"sources": [{"clusterTrustBundle": {}}]}}]}),
            mounted,
            "no clusterTrustBundle",
        ),
        (json!({}), json!({"command": ["/bin/sh", "-c", "exec manager"]}), "there is no sh"),
        (json!({}), json!({"readinessProbe": {"exec": {"command": ["true"]}}}), "readinessProbe.exec"),
        (json!({}), json!({"readinessProbe": {"tcpSocket": {"port": "none"}}}), "has no port \"none\""),
        (json!({}), json!({"readinessProbe": {"tcpSocket": {"port": 70_000}}}), "70000"),
        (json!({}), json!({"resources": {"limits": {"example.com/gpu": 1}}}), "example.com/gpu"),
        (json!({}), json!({"ports": [{"containerPort": 1, "hostPort": 1}]}), "hostPort"),
        (json!({}), json!({"securityContext": {"privileged": true}}), "privileged"),
        (json!({}), json!({"agrs": ["-v"]}), "containers[0].agrs"),
        (json!({}), json!({"args": [3]}), "put it in quotes"),
    ] {
        let error = converted(pod, container, "", &Choices::default()).expect_err(cause);
        assert!(error.contains(cause) && error.contains("Deployment shop/a"), "{cause} is not in {error}");
    }
}

#[test]
fn a_service_is_kept_and_the_host_takes_over_a_self_signed_certificate() {
    let (objects, _) = with_webhook(WEBHOOK, &Choices::default());
    let [operator, service, definition] = &objects[..] else { panic!("{objects:?}") };
    assert_eq!(operator["spec"]["network"], json!({"listen": [{"port": 9443, "service": "hook", "servicePort": 443}]}));
    assert_eq!(operator["spec"]["volumes"], json!([{"name": "certs", "servingCertificate": {}}]));
    assert_eq!(service["metadata"]["annotations"], json!({"hibernal.dev/operator": "a"}));
    assert!(service["spec"].get("selector").is_none());
    assert_eq!(
        definition["metadata"],
        json!({"name": "things.a.test", "annotations": {}, "labels": {"hibernal.dev/inject-ca": "true"}})
    );
}

#[test]
fn objects_that_state_no_namespace_are_the_operators_and_those_of_another_are_not() {
    let (objects, _) = with_webhook(&WEBHOOK.replace(", namespace: shop", ""), &Choices::default());
    assert_eq!(objects[0], with_webhook(WEBHOOK, &Choices::default()).0[0]);
    let (objects, _) = with_webhook(&WEBHOOK.replace("namespace: shop", "namespace: other"), &Choices::default());
    assert!(objects.len() == 5 && objects[0]["spec"].get("network").is_none(), "{objects:?}");
}

#[test]
fn any_other_certificate_is_left_to_cert_manager() {
    let (keep, default) = (Choices { keep_cert_manager: true, ..Choices::default() }, Choices::default());
    for (others, choices) in [
        (WEBHOOK.to_owned(), &keep),
        (WEBHOOK.replace("selfSigned: {}", "ca: {secretName: ca}"), &default),
        (WEBHOOK.replace("[hook.shop.svc]", "[hook.shop.svc, shop.a.test]"), &default),
        (WEBHOOK.replace("kind: CustomResourceDefinition", "kind: APIService"), &default),
    ] {
        let (objects, notes) = with_webhook(&others, choices);
        assert!(objects.len() == 5 && objects[0]["spec"]["volumes"][0]["secret"].is_object(), "{others}");
        assert!(notes.contains("cert-manager must run"), "{notes}");
    }
}

#[test]
fn a_dropped_sidecars_port_is_not_led_to_the_operator() {
    let pod = json!({"containers": [{"name": "proxy", "ports": [{"name": "https", "containerPort": 8443}]}]});
    let choices = Choices { drop_container: vec!["proxy".into()], ..Choices::default() };
    let (objects, notes) =
        converted(pod, json!({}), &WEBHOOK.replace("targetPort: https", "targetPort: 8443"), &choices).unwrap();
    assert!(objects[0]["spec"].get("network").is_none() && notes.contains("leads nowhere"), "{notes}");
    assert!(converted(json!({}), json!({}), "", &choices).unwrap_err().contains("no converted Deployment has"));
}

#[test]
fn each_module_needs_one_deployment_and_others_stay_as_they_are() {
    let two = || vec![deployment("a", json!({}), json!({})), deployment("b", json!({}), json!({}))];
    let (objects, notes) = convert(two(), &[module(Some("shop/b"))], &Choices::default()).unwrap();
    assert!(objects[0] == *two()[0].value() && objects[1]["kind"] == "WasmOperator");
    assert!(notes.contains(&"Deployment shop/a has no module, so it still runs as Pods".into()), "{notes:?}");
    for (modules, cause) in [
        (vec![module(None)], "there are shop/a, shop/b"),
        (vec![module(Some("c"))], "no Deployment \"c\""),
        (vec![module(Some("a")), module(Some("a"))], "two modules"),
    ] {
        let error = convert(two(), &modules, &Choices::default()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(
        converted(json!({}), json!({}), &format!("{WEBHOOK}---\n{}", two()[1].value()), &Choices::default())
            .unwrap_err()
            .contains("also selects")
    );
}

#[test]
fn no_value_in_any_place_causes_a_panic() {
    fn damage(value: &mut Value, random: &mut fastrand::Rng) {
        let children: Vec<_> = match value {
            Value::Array(items) => items.iter_mut().collect(),
            Value::Object(fields) => fields.values_mut().collect(),
            _ => Vec::new(),
        };
        match random.choice(children).filter(|_| random.u8(..6) > 0) {
            Some(child) => damage(child, random),
            None => {
                *value = random
                    .choice([json!(null), json!(7), json!("x"), json!([1]), json!({"a": 1}), json!(true)])
                    .unwrap()
            }
        }
    }
    let pod = json!({"volumes": [{"name": "certs", "secret": {"secretName": "tls"}}]});
    let container = json!({"readinessProbe": {"httpGet": {"port": 1}}, "resources": {"limits": {"cpu": 1}}, "volumeMounts": [{"name": "certs", "mountPath": "/c"}]});
    let mut sound = parse_manifests_from(WEBHOOK.replace("https", "1").as_bytes(), Path::new("others")).unwrap();
    sound.push(deployment("a", pod, container));
    convert(sound.clone(), &[module(None)], &Choices::default()).unwrap();
    let outcomes = (0..150).map(|seed| {
        let (mut random, mut values) = (fastrand::Rng::with_seed(seed), json!(sound));
        (0..2).for_each(|_| damage(&mut values[random.usize(..sound.len())], &mut random));
        let objects = items(&values).filter_map(|value| value.clone().try_into().ok()).collect();
        convert(objects, &[module(None)], &Choices::default()).is_ok()
    });
    assert!((1..150).contains(&outcomes.filter(|converted| *converted).count()));
}
