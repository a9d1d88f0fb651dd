// Classify an image with ONNX Runtime in C++. Export with `--input image`, so that the graph
// normalizes. The image is a binary RGB PPM of the input's size. Prints the class index and logit.
//
//   c++ -std=c++17 ort_example.cpp -I DIR_OF_HEADERS -L DIR_OF_LIBRARY -lonnxruntime -o classify
//   ./classify MODEL.onnx IMAGE.ppm

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("Usage: classify MODEL.onnx IMAGE.ppm");
  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  environment.DisableTelemetryEvents();
  Ort::Session session(environment, argv[1], Ort::SessionOptions());
  auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  shape[0] = 1;

  std::ifstream file(argv[2], std::ios::binary);
  std::string magic;
  int64_t width = 0, height = 0, max_value = 0;
  (file >> magic >> width >> height >> max_value).ignore();
  if (magic != "P6" || max_value != 255 || shape != std::vector<int64_t>{1, height, width, 3})
    throw std::runtime_error("Expected an export with --input image, and a PPM of its size.");
  std::vector<uint8_t> pixels(height * width * 3);
  if (!file.read(reinterpret_cast<char*>(pixels.data()), pixels.size()))
    throw std::runtime_error("The image is truncated.");

  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto input = Ort::Value::CreateTensor(memory, pixels.data(), pixels.size(), shape.data(), 4);
  const char *input_name = "input", *output_name = "logits";
  auto outputs = session.Run(Ort::RunOptions(), &input_name, &input, 1, &output_name, 1);
  const float* logits = outputs[0].GetTensorData<float>();
  const float* max_logit =
      std::max_element(logits, logits + outputs[0].GetTensorTypeAndShapeInfo().GetElementCount());
  std::cout << max_logit - logits << ' ' << *max_logit << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
