// Runs raw.onnx, from `efficientdet export -w best.pth --raw --batch_size 1 --output raw.onnx`, on slide.jpg.
#include <iostream>
#include <opencv2/dnn.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>

int main() {
  // image_size, canvas_color, score_threshold, nms_threshold and agnostic_nms from raw.onnx.json
  const int width = 512, height = 512;
  const cv::Scalar padding(124, 116, 104);
  const float score_threshold = 0.3f, nms_threshold = 0.6f;
  const bool agnostic_nms = true;

  cv::Mat image = cv::imread("slide.jpg"), input(height, width, CV_8UC3, padding);
  const double scale = std::min(double(width) / image.cols, double(height) / image.rows);
  cv::cvtColor(image, image, cv::COLOR_BGR2RGB);
  cv::resize(image, image, {}, scale, scale, scale < 1 ? cv::INTER_AREA : cv::INTER_LINEAR);
  image.copyTo(input(cv::Rect(0, 0, image.cols, image.rows)));

  cv::dnn::Net net = cv::dnn::readNetFromONNX("raw.onnx");
  net.setInput(cv::Mat({1, height, width, 3}, CV_8U, input.data));
  std::vector<cv::Mat> outputs;
  net.forward(outputs, std::vector<std::string>{"boxes", "scores"});

  std::vector<cv::Rect2d> boxes;
  std::vector<float> scores;
  std::vector<int> labels, keep;
  for (int anchor = 0; anchor < outputs[1].size[1]; ++anchor) {
    const float *box = outputs[0].ptr<float>(0, anchor), *score = outputs[1].ptr<float>(0, anchor);
    for (int label = 0; label < outputs[1].size[2]; ++label) {
      if (score[label] < score_threshold) continue;
      boxes.emplace_back(cv::Point2d(box[0], box[1]) / scale, cv::Point2d(box[2], box[3]) / scale);
      scores.push_back(score[label]);
      labels.push_back(label);
    }
  }
  const std::vector<int> groups = agnostic_nms ? std::vector<int>(labels.size()) : labels;
  cv::dnn::NMSBoxesBatched(boxes, scores, groups, 0, nms_threshold, keep);
  for (int i : keep) {
    const cv::Rect2d box = boxes[i] & cv::Rect2d(0, 0, image.cols / scale, image.rows / scale);
    if (box.area() <= boxes[i].area() / 2) continue;  // It lies mostly on the padding.
    std::cout << labels[i] << ' ' << scores[i] << ' ' << box << '\n';
  }
}
