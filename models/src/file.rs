//! The model file: a header, then a summary and the model, each as CBOR under a checksum.
//! docs/models.md describes it. A reader must go on opening every version that was ever written.

use arrow::array::Array;
use arrow::datatypes::DataType::{Float64, Int32};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{Head, Model};
use crate::{Error, Result, refuse};

const MAGIC: &[u8; 8] = b"WARPFRM\0";
/// Each version has only added operations, heads and optional fields.
const FORMAT_VERSION: u32 = 5;

/// What a list of models shows. It comes first, so that the rest need not be read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    pub algorithm: String,
    pub rows: Option<usize>,
}

pub(crate) fn is_model_file(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

fn write_section(file: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
    let mut content = Vec::new();
    ciborium::into_writer(value, &mut content).map_err(|cause| Error::Invalid(cause.to_string()))?;
    file.extend((content.len() as u64).to_le_bytes());
    file.extend(blake3::hash(&content).as_bytes());
    file.extend(content);
    Ok(())
}

fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
    bytes.split_off(..length).ok_or_else(|| Error::Invalid("it is damaged: it ends too soon".into()))
}

fn take_number<const BYTES: usize>(bytes: &mut &[u8]) -> Result<u64> {
    Ok(take(bytes, BYTES)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn take_section<T: DeserializeOwned>(bytes: &mut &[u8]) -> Result<T> {
    let (length, checksum) = (take_number::<8>(bytes)?, take(bytes, blake3::OUT_LEN)?);
    let content = take(bytes, length.try_into().unwrap_or(usize::MAX))?;
    if blake3::hash(content).as_bytes() != checksum {
        refuse!("it is damaged: its checksum does not match");
    }
    ciborium::from_reader(content).map_err(|cause| match cause {
        ciborium::de::Error::Semantic(_, why) => Error::Invalid(format!("it is malformed: {why}")),
        _ => Error::Invalid("it is malformed: its content is not CBOR".into()),
    })
}

impl Summary {
    /// Takes the header and the summary off the start of a file.
    pub fn take(bytes: &mut &[u8]) -> Result<Summary> {
        if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
            refuse!("it is damaged, or is no Warpframe model");
        }
        take(bytes, MAGIC.len())?;
        match take_number::<4>(bytes)? as u32 {
            1..=FORMAT_VERSION => take_section(bytes),
            0 => refuse!("it is damaged: it has no format version"),
            newer => refuse!("its format version, {newer}, is newer than this Warpframe's, {FORMAT_VERSION}; upgrade"),
        }
    }
}

impl Model {
    pub fn to_file(&self) -> Result<Vec<u8>> {
        let mut file = [&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat();
        write_section(&mut file, &Summary { algorithm: self.algorithm.clone(), rows: self.rows })?;
        write_section(&mut file, self)?;
        Ok(file)
    }

    /// An error says what is wrong with "it", the file.
    pub fn from_file(mut bytes: &[u8]) -> Result<Model> {
        Summary::take(&mut bytes)?;
        let model: Model = take_section(&mut bytes)?;
        if !bytes.is_empty() {
            refuse!("it is damaged: it goes on after its end");
        }
        // A checksum finds accidents, but anyone can compute one.
        if let Err(why) = model.program.check(model.inputs.len()) {
            refuse!("it is malformed: {why}");
        }
        if !model.has_sound_outputs() {
            refuse!("it is malformed: its program's outputs are not those of its task");
        }
        Ok(model)
    }

    fn has_sound_outputs(&self) -> bool {
        let (graph, outputs) = (&self.program.graph, &self.program.outputs);
        let types: Vec<_> = outputs.iter().map(|&id| graph.data_type(id)).collect();
        match (&self.head, &types[..]) {
            (Head::Transformer { names, .. }, _) => names.len() == outputs.len(),
            (Head::Clusterer | Head::Detector | Head::Membership, [Int32, Float64])
            | (Head::Regressor { .. }, [Float64, Float64])
            | (Head::Density, [Float64] | [Float64, Float64]) => true,
            (Head::Search { directory, neighbours }, _) => *neighbours > 0 && directory.takes(&types),
            (Head::Parametric { parameters, family, .. }, _) => {
                types.iter().all(|&data_type| *data_type == Float64)
                    && types.len() == 1 + parameters.len() + self.head.answers()
                    && family.is_none_or(|family| *parameters == family.parameters())
            }
            (Head::Mixture, [Int32, floats @ ..]) => {
                floats.len() > 1 && floats.iter().all(|&data_type| *data_type == Float64)
            }
            (Head::Classifier { labels, texts, positive, .. }, [probabilities @ .., Int32, Int32]) => {
                let classes = probabilities.len();
                probabilities.iter().all(|&data_type| *data_type == Float64)
                    && [labels.0.len(), texts.len()] == [classes; 2]
                    && positive.is_none_or(|class| class < classes && classes == 2)
                    && graph.classes_named_by(outputs[classes]) == Some(classes)
                    && graph.categories_of(outputs[classes + 1]) == Some(classes)
            }
            _ => false,
        }
    }
}
