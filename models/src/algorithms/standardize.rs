use crate::Result;
use crate::model::Parameter;
use crate::options::{COLUMNS, EXCLUDE, Kind, OptionSpec};
use crate::registry::{Algorithm, Categories, Fitted, Task, Training};
use crate::statistics::moments;

const WITH_MEAN: OptionSpec = OptionSpec { names: &["with_mean"], kind: Kind::Flag(true), about: "Subtract the mean." };
const WITH_STD: OptionSpec =
    OptionSpec { names: &["with_std"], kind: Kind::Flag(true), about: "Divide by the standard deviation." };

pub(crate) static STANDARDIZE: Algorithm = Algorithm {
    names: &["standardize", "standard_scaler"],
    about: "Gives each column a mean of 0 and a variance of 1. A constant column becomes 0. \
            Learns `mean`, `var` and `scale`.",
    task: Task::Columnwise,
    options: &[WITH_MEAN, WITH_STD, COLUMNS, EXCLUDE],
    categories: Categories::OneHot,
    effort: 1.0,
    fit,
};

fn fit(training: &mut Training) -> Result<Fitted> {
    let found = moments(training.dataset, training.features, training.weight)?;
    let (with_mean, with_std) = (training.options.flag(&WITH_MEAN), training.options.flag(&WITH_STD));
    let scales: Vec<f64> = (found.iter().map(|column| column.variance().sqrt()))
        .map(|deviation| if with_std && deviation > 0.0 { deviation } else { 1.0 })
        .collect();
    let columns = training.features.iter().zip(&found).zip(&scales);
    let outputs = columns.map(|((feature, column), scale)| {
        let (centre, rest) = if with_mean { column.mean() } else { (0.0, 0.0) };
        feature.scaled(&mut training.dataset.graph, centre, 1.0 / scale, -rest / scale, None)
    });
    Ok(Fitted {
        outputs: outputs.collect(),
        parameters: vec![
            Parameter::by_feature("mean", found.iter().map(|column| column.mean().0)),
            Parameter::by_feature("var", found.iter().map(|column| column.variance())),
            Parameter::by_feature("scale", scales),
        ],
        converged: true,
    })
}
