// What the files of the Python module share.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

namespace mk::python {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

// Python ends a daemon thread that asks for the GIL during exit by unwinding it, which would abort the process here.
// Such a thread sleeps until the process is gone.
class WithoutGil {
 public:
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

void bind_records(py::module_& module);
void bind_weights(py::module_& module);

}  // namespace mk::python
