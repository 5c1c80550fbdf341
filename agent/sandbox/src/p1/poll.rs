//! `poll_oneoff`, the call in which a module sleeps.

use std::task::{Context, Poll};

use wasmtime::Linker;

use super::abi::{Errno, Mem, Outcome, blocking_calls, calls, u32_at, u64_at};
use super::descriptors::{Descriptors, Object};
use super::timer_heap::TimerHeap;
use super::{HIBERNAL, State, StoreData, WASI, process};
use crate::Timers;
use crate::limits::{MAX_HANDLES, MAX_TRANSFER_BYTES};
use crate::wait::Shared;

const SUBSCRIPTION_BYTES: usize = 48;
const CLOCK: u8 = 0;
const READ: u8 = 1;
const WRITE: u8 = 2;
const ABSOLUTE_TIME: u8 = 1;

enum Interest {
    /// A reading of the monotonic clock.
    Time(u64),
    Read(u32),
    Write(u32),
}

struct Subscription {
    user_data: u64,
    interest: Interest,
}

impl Subscription {
    fn parse(record: &[u8; SUBSCRIPTION_BYTES], host: &StoreData) -> Outcome<Self> {
        let interest = match record[8] {
            CLOCK => {
                let (now, timeout) = (process::clock(host, u32_at(record, 16))?, u64_at(record, 24));
                let delay = if record[40] & ABSOLUTE_TIME == 0 { timeout } else { timeout.saturating_sub(now) };
                Interest::Time(host.shared.now().saturating_add(delay))
            }
            READ => Interest::Read(u32_at(record, 16)),
            WRITE => Interest::Write(u32_at(record, 16)),
            _ => return Err(Errno::Invalid),
        };
        Ok(Self { user_data: u64_at(record, 0), interest })
    }

    /// The `event` structure, once the subscription has one.
    fn event(&self, descriptors: &Descriptors, shared: &Shared, cx: &mut Context<'_>) -> Option<[u64; 4]> {
        let object = |fd| descriptors.get(fd).map(|descriptor| &descriptor.object);
        let (kind, ready) = match self.interest {
            Interest::Time(time) => (CLOCK, Ok(if shared.now() >= time { Poll::Ready(0) } else { Poll::Pending })),
            Interest::Read(fd) => (
                READ,
                object(fd).map(|object| match object {
                    Object::Stream(stream) => stream.poll_readable(cx),
                    Object::Listener(listener) => listener.poll_acceptable(cx).map(|()| 1),
                    _ => Poll::Ready(1),
                }),
            ),
            Interest::Write(fd) => (
                WRITE,
                object(fd).map(|object| match object {
                    Object::Stream(stream) => stream.poll_writable(cx),
                    _ => Poll::Ready(MAX_TRANSFER_BYTES),
                }),
            ),
        };
        let (errno, bytes) = match ready {
            Ok(Poll::Pending) => return None,
            Ok(Poll::Ready(bytes)) => (0, bytes as u64),
            Err(errno) => (errno as u64, 0),
        };
        Some([self.user_data, errno | u64::from(kind) << 16, bytes, 0])
    }
}

async fn poll(mem: &mut Mem<'_>, host: &mut StoreData, at: u32, count: usize) -> Outcome<Vec<[u64; 4]>> {
    if count == 0 || count > 2 * MAX_HANDLES {
        return Err(Errno::Invalid);
    }
    let records = mem.slice(at, count * SUBSCRIPTION_BYTES)?.as_chunks().0;
    let subscriptions = records.iter().map(|record| Subscription::parse(record, host)).collect::<Outcome<Vec<_>>>()?;
    let times = subscriptions.iter().filter_map(|subscription| match subscription.interest {
        Interest::Time(time) => Some(time),
        _ => None,
    });
    let deadline = times.min();

    let (State { descriptors, timer_heap, timer_report, .. }, shared) = (&mut host.abi, &*host.shared);
    let timers = || {
        let Some(deadline) = deadline else { return Timers::default() };
        let told = match timer_heap {
            Some(heap) => heap.timers(mem, shared, deadline),
            None => timer_report.timers(mem, shared, deadline),
        };
        told.unwrap_or_else(|| Timers { exact: shared.instant(deadline), listed: Vec::new() })
    };
    let events = |cx: &mut Context<'_>| {
        let events: Vec<_> = subscriptions.iter().filter_map(|one| one.event(descriptors, shared, cx)).collect();
        if events.is_empty() { Poll::Pending } else { Poll::Ready(events) }
    };
    Ok(shared.wait(timers, events).await)
}

pub(super) fn define(linker: &mut Linker<StoreData>) -> wasmtime::Result<()> {
    blocking_calls! { linker, WASI, |mem, host|
        poll_oneoff(subscriptions: u32, events_out: u32, count: u32, count_out: u32) {
            let events = poll(&mut mem, host, subscriptions, count as usize).await?;
            let bytes: Vec<u8> = events.as_flattened().iter().flat_map(|field| field.to_le_bytes()).collect();
            mem.write(events_out, &bytes)?;
            mem.write_u32(count_out, events.len())
        }
    }
    calls! { linker, HIBERNAL, |mem, host|
        watch_timers(layout: u32) {
            host.abi.timer_heap = Some(TimerHeap::describe(&mem, layout)?);
            Ok(())
        }
        report_timers(entries: u32, count: u32) {
            host.abi.timer_report.locate(entries, count)
        }
    }
    Ok(())
}
