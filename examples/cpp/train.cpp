// Trains a step model with onnxruntime's C++ API, and writes a state for `onnx-autodiff export`.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

using nlohmann::json;
using Shape = std::vector<int64_t>;
using Tensors = std::map<std::string, Ort::Value>;

constexpr int kEpochs = 3;
constexpr int64_t kBatchSize = 32;
constexpr float kLearningRate = 0.003f;

// As safetensors, the metadata of a compact state and onnxruntime name each type.
struct Type {
  std::string code, name;
  ONNXTensorElementDataType element;
};
const std::vector<Type> kTypes = {
    {"F32", "float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},   {"F64", "float64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {"F16", "float16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16}, {"I32", "int32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
    {"I64", "int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},     {"BOOL", "bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};

void Require(bool holds, const std::string& message) {
  if (!holds) throw std::runtime_error(message);
}

template <typename Key>
const Type& TypeWith(Key Type::*key, const Key& value) {
  auto found = std::ranges::find(kTypes, value, key);
  Require(found != kTypes.end(), "a tensor's type is not in kTypes");
  return *found;
}

Ort::Value Zeros(const Type& type, const Shape& shape) {
  auto tensor = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), type.element);
  std::fill_n(tensor.GetTensorMutableData<char>(), tensor.GetTensorSizeInBytes(), 0);
  return tensor;
}

// A safetensors file is the length of a JSON header in 8 bytes, that header, and then each tensor's bytes.
// The second result is the record that onnx-autodiff keeps in the header.
std::pair<Tensors, json> Read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  uint64_t length = 0;
  file.read(reinterpret_cast<char*>(&length), sizeof length);
  Require(file && length < std::filesystem::file_size(path), path + " is no safetensors file");
  std::string text(length, ' ');
  file.read(text.data(), length);
  json header = json::parse(text);
  json record = json::parse(header.value("/__metadata__/onnx_autodiff"_json_pointer, "{}"));
  header.erase("__metadata__");

  Tensors tensors;
  for (auto& [name, entry] : header.items()) {
    auto tensor = Zeros(TypeWith<std::string>(&Type::code, entry.at("dtype")), entry.at("shape"));
    file.seekg(sizeof length + length + entry.at("data_offsets").at(0).get<uint64_t>());
    Require(!!file.read(tensor.GetTensorMutableData<char>(), tensor.GetTensorSizeInBytes()), path + " is cut short");
    tensors.emplace(name, std::move(tensor));
  }
  for (auto& [name, entry] : record["zeros"].items())
    tensors.emplace(name, Zeros(TypeWith<std::string>(&Type::name, entry.at("type")), entry.at("shape")));
  return {std::move(tensors), record};
}

void Write(const std::string& path, const Tensors& state, const json& source) {
  json record = {{"format", 1}, {"source", source}, {"progress", nullptr}}, header;
  header["__metadata__"]["onnx_autodiff"] = record.dump();
  for (size_t end = 0; auto& [name, tensor] : state) {
    auto info = tensor.GetTensorTypeAndShapeInfo();
    header[name] = {{"dtype", TypeWith(&Type::element, info.GetElementType()).code},
                    {"shape", info.GetShape()},
                    {"data_offsets", {end, end + tensor.GetTensorSizeInBytes()}}};
    end += tensor.GetTensorSizeInBytes();
  }
  std::string text = header.dump(), draft = path + ".draft";
  uint64_t length = text.size();
  std::ofstream file(draft, std::ios::binary);
  file.write(reinterpret_cast<char*>(&length), sizeof length) << text;
  for (auto& [name, tensor] : state) file.write(tensor.GetTensorData<char>(), tensor.GetTensorSizeInBytes());
  file.close();
  Require(!!file, "cannot write " + path);
  std::filesystem::rename(draft, path);
}

// A view of the batch that starts at this example.
Ort::Value Batch(Ort::Value& all, int64_t first) {
  auto info = all.GetTensorTypeAndShapeInfo();
  Shape shape = info.GetShape();
  Require(!shape.empty() && first < shape[0], "every tensor of the data must hold all examples along its first axis");
  size_t row = all.GetTensorSizeInBytes() / shape[0];
  shape[0] = std::min(kBatchSize, shape[0] - first);
  return Ort::Value::CreateTensor(all.GetTensorMemoryInfo(), all.GetTensorMutableData<char>() + first * row,
                                  shape[0] * row, shape.data(), shape.size(), info.GetElementType());
}

// Replaces the state by the next one, and returns the loss.
double Step(Ort::Session& session, Tensors& state, Tensors& data, int64_t first) {
  auto rate = Zeros(TypeWith<std::string>(&Type::name, "float32"), {});
  *rate.GetTensorMutableData<float>() = kLearningRate;
  Ort::IoBinding binding(session);
  binding.BindInput("learning_rate", rate);
  binding.BindOutput("loss", rate.GetTensorMemoryInfo());
  for (auto& [name, all] : data) binding.BindInput(name.c_str(), Batch(all, first));
  for (auto& [name, tensor] : state) {
    binding.BindInput(name.c_str(), tensor);
    binding.BindOutput((name + "_next").c_str(), tensor.GetTensorMemoryInfo());
  }
  session.Run(Ort::RunOptions(), binding);
  auto results = binding.GetOutputValues();
  for (size_t index = 1; auto& [name, tensor] : state) tensor = std::move(results[index++]);
  bool is_double = results[0].GetTensorSizeInBytes() == sizeof(double);
  return is_double ? *results[0].GetTensorData<double>() : *results[0].GetTensorData<float>();
}

int main(int count, char** arguments) try {
  Require(count == 5, "usage: train STEP.onnx STATE.safetensors DATA.safetensors OUT.safetensors");
  Ort::Env environment;
  Ort::Session session(environment, std::filesystem::path(arguments[1]).c_str(), Ort::SessionOptions());
  auto manifest = session.GetModelMetadata().LookupCustomMetadataMapAllocated("onnx_autodiff",
                                                                              Ort::AllocatorWithDefaultOptions());
  json source = manifest ? json::parse(manifest.get())["transforms"].back()["step"]["source"] : json();
  Require(source.is_string(), "the model is not a step model");

  auto [state, record] = Read(arguments[2]);
  Require(record["source"].is_null() || record["source"] == source, "the state belongs to another model");
  Tensors data = Read(arguments[3]).first;
  Require(!data.empty(), "the data holds no tensors");
  int64_t examples = data.begin()->second.GetTensorTypeAndShapeInfo().GetShape().at(0);

  for (int epoch = 1; epoch <= kEpochs; epoch++) {
    double sum = 0, steps = 0;
    for (int64_t first = 0; first < examples; first += kBatchSize, steps++) sum += Step(session, state, data, first);
    std::cout << "epoch " << epoch << ": loss " << sum / steps << '\n';
  }
  Write(arguments[4], state, source);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
