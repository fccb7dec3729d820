//! Which versions get a function's requests, and its other settings.

use axum::http::StatusCode;
use hotbed_protocol::api::{ChangeFunction, Traffic};

use super::checks;
use crate::{
    Manager,
    catalog::Function,
    error::{ApiError, Result},
};

impl Manager {
    pub(crate) async fn change_function(&self, function: &Function, change: ChangeFunction) -> Result<()> {
        let change = |function: &mut Function| {
            function.settings = function.settings.clone().with(change);
            checks::settings(&function.settings)
        };
        self.functions.change(&function.id, change).await
    }

    pub(crate) async fn set_traffic(&self, function: &Function, mut traffic: Traffic) -> Result<()> {
        let sum: u64 = traffic.values().copied().map(u64::from).sum();
        if sum != 100 {
            return Err(ApiError::invalid(format!("the shares add up to {sum}, and must add up to 100")));
        }
        traffic.retain(|_, weight| *weight > 0);
        let change = |function: &mut Function| {
            traffic.keys().try_for_each(|&number| self.ready_version(function, number).map(drop))?;
            function.traffic = traffic;
            Ok(())
        };
        self.functions.change(&function.id, change).await
    }

    pub(crate) async fn roll_back_function(&self, function: &Function, to: Option<u32>) -> Result<()> {
        let change = |function: &mut Function| {
            let newest = function.traffic.keys().max().copied().unwrap_or(0);
            let before = function.served.range(..newest).rev().find(|number| function.versions.contains_key(number));
            let none = || ApiError::new(StatusCode::CONFLICT, "no earlier version has served; name the one to go to");
            let number = to.or(before.copied()).ok_or_else(none)?;
            self.ready_version(function, number)?;
            function.served.retain(|&served| served <= number);
            function.traffic = [(number, 100)].into();
            Ok(())
        };
        self.functions.change(&function.id, change).await
    }
}

/// Gives a new version its share, and the others the rest in their present proportions.
pub(super) fn with_share(traffic: &Traffic, version: u32, share: u32) -> Traffic {
    if traffic.is_empty() {
        return Traffic::from_iter((share > 0).then_some((version, 100)));
    }
    let (mut before, mut given) = (0, 0);
    let scaled = traffic.iter().map(|(&number, weight)| {
        before += weight;
        let earlier = std::mem::replace(&mut given, before * (100 - share) / 100);
        (number, given - earlier)
    });
    scaled.chain([(version, share)]).filter(|(_, weight)| *weight > 0).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_always_add_up_and_the_first_version_gets_all_or_none() {
        let split = Traffic::from([(1, 33), (2, 66), (3, 1)]);
        for share in 0..=100 {
            let after = with_share(&split, 4, share);
            assert_eq!((after.values().sum::<u32>(), after.get(&4).copied().unwrap_or(0)), (100, share));
        }
        assert_eq!(with_share(&split, 4, 0), split);
        assert_eq!([0, 10].map(|share| with_share(&Traffic::new(), 1, share)), [Traffic::new(), [(1, 100)].into()]);
    }
}
