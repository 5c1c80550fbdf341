//! Whom the gateway acts as, and which server it trusts.

use anyhow::{Result, ensure};
use hibernal_gateway::{Error, Gateway, Identity, Timing, Upstream};
use hibernal_hw_tests::{Authority, FRONT_PROXY_USER, eventually};
use http::Request;
use serde_json::{Value, json};
use tokio::time::{self, Duration};

use crate::support::{Scene, assert_failure, brief_legs, call, exchange, get, run, run_on_one_thread};

const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

async fn who_am_i(scene: &Scene, request: http::request::Builder) -> Result<Value> {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let (code, answer) = call(&scene.guest, request.method("POST").uri(WHO_AM_I), &review).await?;
    assert_eq!(code, 201, "{answer}");
    assert!(!answer.to_string().contains("eyJ"), "a token reached the guest: {answer}");
    Ok(answer["status"]["userInfo"].clone())
}

fn account(scene: &Scene) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": scene.namespace, "name": "default"}})
}

#[test]
fn a_guest_is_its_service_account_whatever_credentials_it_sends() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let reader = cluster.service_account(&scene.namespace, "reader").await?;
        cluster.grant(&reader, Some(&scene.namespace), "", "secrets", &["list"]).await?;
        let minting = Request::post(scene.path("serviceaccounts/reader/token"));
        let (_, minted) = call(&cluster.client(), minting, &json!({"spec": {}})).await?;
        let bearer = format!("Bearer {}", minted["status"]["token"].as_str().unwrap());

        let claims: [&[(&str, &str)]; 5] = [
            &[],
            &[("Authorization", "Bearer placeholder"), ("Proxy-Authorization", &bearer)],
            &[("Connection", "authorization")],
            &[("X-Remote-User", FRONT_PROXY_USER), ("X-Remote-Group", "system:masters")],
            &[("Sec-WebSocket-Protocol", "base64url.bearer.authorization.k8s.io.YQ, base64.binary.k8s.io")],
        ];
        for headers in claims {
            let claiming = || headers.iter().fold(Request::builder(), |it, (name, value)| it.header(*name, *value));
            let (_, refusal) = call(&scene.guest, claiming().uri(scene.path("secrets")), &Value::Null).await?;
            assert_failure(&refusal, 403, "Forbidden");
            assert_eq!(who_am_i(&scene, claiming()).await?["username"], scene.user, "with {headers:?}");
        }
        let as_other =
            Request::get(scene.path("configmaps")).header("Authorization", "").header("Authorization", &bearer);
        let (_, refusal) = call(&scene.guest, as_other, &Value::Null).await?;
        assert_failure(&refusal, 403, "Forbidden");
        assert!(refusal["message"].to_string().contains(&reader), "{refusal}");
        Ok(())
    })
}

#[test]
fn impersonation_is_honoured_under_rbac() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let tenant = cluster.service_account(&scene.namespace, "tenant").await?;
        let as_tenant =
            || Request::builder().header("Impersonate-User", &tenant).header("Connection", "impersonate-user");
        let refusal = async |target: String| {
            let (_, refusal) = call(&scene.guest, as_tenant().uri(target), &Value::Null).await?;
            assert_failure(&refusal, 403, "Forbidden");
            anyhow::Ok(refusal["message"].to_string())
        };
        assert!(refusal(scene.path("configmaps")).await?.contains("cannot impersonate"));

        cluster.grant(&scene.user, Some(&scene.namespace), "", "serviceaccounts", &["impersonate"]).await?;
        assert_eq!(who_am_i(&scene, as_tenant()).await?["username"], tenant);
        for target in ["configmaps", "configmaps?watch=true"] {
            assert!(refusal(scene.path(target)).await?.contains(&tenant), "{target} ran with the operator's rights");
        }
        Ok(())
    })
}

#[test]
fn opening_tells_its_failures_apart() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let open = async |host_client, identity| {
            Gateway::open(Upstream::new(&cluster.config(), host_client).unwrap(), identity, drop).await.err()
        };
        for (namespace, name) in
            [(&*scene.namespace, "absent"), ("absent", "default"), (&scene.namespace, "a/../default")]
        {
            let identity = Identity { namespace: namespace.into(), service_account: name.into() };
            assert_eq!(open(cluster.client(), identity.clone()).await, Some(Error::MissingServiceAccount(identity)));
        }

        let error = open(cluster.client_for("nobody", None).await?, scene.identity()).await;
        assert!(matches!(&error, Some(Error::TokenRefused { cause, .. }) if cause.contains("nobody")), "{error:?}");

        scene.relay.go_down();
        let error = open(scene.relay.config(cluster).try_into()?, scene.identity()).await;
        assert!(matches!(error, Some(Error::Unreachable { .. })), "{error:?}");

        let plain = kube::Config::new("http://127.0.0.1:1".parse()?);
        assert!(matches!(Upstream::new(&plain, cluster.client()), Err(Error::Config { .. })));
        Ok(())
    })
}

#[test]
fn a_token_is_reused_and_then_renewed_before_it_expires() -> Result<()> {
    run_on_one_thread(async |cluster, scene| {
        let gateway =
            Gateway::open(Upstream::new(&cluster.config(), cluster.client())?, scene.identity(), drop).await?;
        let mut token_ids = Vec::new();
        for minutes in [0, 30, 25] {
            time::pause();
            time::advance(Duration::from_secs(minutes * 60)).await;
            time::resume();
            let answer =
                exchange(&gateway, format!("POST {WHO_AM_I} HTTP/1.0\r\ncontent-length: 2\r\n\r\n{{}}")).await?;
            token_ids.push(answer.split_once("JTI=").expect(&answer).1[..36].to_owned());
        }
        assert!(token_ids[0] == token_ids[1] && token_ids[1] != token_ids[2], "{token_ids:?}");
        Ok(())
    })
}

#[test]
fn a_recreated_service_account_goes_unnoticed_by_the_guest() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let old = who_am_i(&scene, Request::builder()).await?;
        cluster.delete(&account(&scene)).await?;
        let new = cluster.apply(&account(&scene)).await?;
        assert_ne!(old["uid"], new["metadata"]["uid"]);

        // The server remembers a good token for ten seconds. Every request meanwhile must succeed.
        eventually("a token for the new ServiceAccount", async || {
            ensure!(who_am_i(&scene, Request::builder()).await.unwrap()["uid"] == new["metadata"]["uid"]);
            Ok(())
        })
        .await?;
        assert_eq!(*scene.gateway.fault().borrow(), None);
        assert_eq!(cluster.get(&account(&scene)).await?, new, "a token is not written down");
        Ok(())
    })
}

#[test]
fn a_deleted_service_account_ends_watches_and_fails_closed() -> Result<()> {
    run(brief_legs(), async |cluster, scene| {
        let start = scene.touch(cluster, "a").await?;
        let mut events = scene.watch(&format!("resourceVersion={start}")).await?;
        cluster.delete(&account(&scene)).await?;

        assert_eq!(events.next().await?, None);
        assert_eq!(*scene.gateway.fault().borrow(), Some(Error::MissingServiceAccount(scene.identity())));
        let (_, refusal) = get(&scene.guest, "/healthz").await?;
        assert_failure(&refusal, 401, "Unauthorized");
        assert!(refusal["message"].as_str().unwrap().contains("does not exist"), "{refusal}");

        cluster.apply(&account(&scene)).await?;
        eventually("the gateway to recover", async || {
            ensure!(get(&scene.guest, &scene.path("configmaps")).await?.0 == 200);
            Ok(())
        })
        .await?;
        assert_eq!(*scene.gateway.fault().borrow(), None);
        Ok(())
    })
}

#[test]
fn the_kubeconfigs_server_settings_are_honoured() -> Result<()> {
    run(Timing::default(), async |cluster, scene| {
        let stranger = Authority::new("stranger")?.identity().certificate;
        let stranger: rustls::pki_types::CertificateDer =
            rustls::pki_types::pem::PemObject::from_pem_slice(stranger.as_bytes())?;
        let ask = async |path: &str, change: &dyn Fn(&mut kube::Config)| -> Result<String> {
            let mut config = cluster.config();
            change(&mut config);
            let gateway = Gateway::open(Upstream::new(&config, cluster.client())?, scene.identity(), drop).await?;
            exchange(&gateway, format!("GET {path} HTTP/1.0\r\n\r\n")).await
        };
        let distrust = |config: &mut kube::Config| config.root_cert = Some(vec![stranger.to_vec()]);
        let insecure = |config: &mut kube::Config| {
            distrust(config);
            config.accept_invalid_certs = true;
        };
        let named = |name: &'static str| move |config: &mut kube::Config| config.tls_server_name = Some(name.into());
        let prefixed =
            |config: &mut kube::Config| config.cluster_url = format!("{}/apis/", cluster.url()).parse().unwrap();

        for (answer, code, text) in [
            (ask("/healthz", &distrust).await?, 503, "UnknownIssuer"),
            (ask("/healthz", &insecure).await?, 200, "ok"),
            (ask("/healthz", &named("localhost")).await?, 200, "ok"),
            (ask("/healthz", &named("other.invalid")).await?, 503, "not valid for name"),
            (ask("/apps/v1", &prefixed).await?, 200, "deployments"),
        ] {
            assert!(answer.starts_with(&format!("HTTP/1.1 {code}")) && answer.contains(text), "{answer}");
        }
        Ok(())
    })
}
