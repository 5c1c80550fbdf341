//! sd_notify. Outside systemd it does nothing.

use sd_notify::NotifyState;
use tokio::runtime::Handle;

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Reports the daemon as started, which does not wait for the API server, and then feeds the watchdog for as long as
/// both this runtime and the `guests` one run tasks.
pub async fn run(guests: Handle) {
    notify(NotifyState::Ready);
    let Some(timeout) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    while guests.spawn(async {}).await.is_ok() {
        notify(NotifyState::Watchdog);
        tokio::time::sleep(timeout / 3).await;
    }
}

pub fn stopping() {
    notify(NotifyState::Stopping);
}
