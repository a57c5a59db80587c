#include "python/bindings.h"

#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <set>

#include "cpu/instruction_set.h"
#include "graph/lock.h"
#include "runtime/evaluator.h"
#include "runtime/launch.h"
#include "runtime/schedule.h"
#include "runtime/thread_pool.h"

namespace lazulite::python {
namespace {

// While the interpreter exits, it ends a daemon thread that asks for the GIL by unwinding its
// stack, which would abort the process at the first `noexcept`. Such a thread waits instead.
template <typename Request>
auto take_gil_or_wait(Request request) {
  try {
    return request();
  } catch (...) {
    while (true) pause();
  }
}

void without_gil(const std::function<void()>& work) {
  if (!PyGILState_Check()) return work();
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  take_gil_or_wait([state] { PyEval_RestoreThread(state); });
  if (error) std::rethrow_exception(error);
}

void check_signals() {
  const PyGILState_STATE state = take_gil_or_wait(PyGILState_Ensure);
  std::exception_ptr error;
  if (PyErr_CheckSignals() != 0) error = std::make_exception_ptr(nb::python_error());
  PyGILState_Release(state);
  if (error) std::rethrow_exception(error);
}

nb::handle set_wakeup_fd;

// An event loop has been told of the signal already, and must not hear of it twice.
void put_sigint_back() {
  const nb::object event_loop = nb::steal(PyObject_CallFunction(set_wakeup_fd.ptr(), "i", -1));
  PyErr_SetInterrupt();
  if (event_loop) Py_XDECREF(PyObject_CallOneArg(set_wakeup_fd.ptr(), event_loop.ptr()));
  PyErr_Clear();
}

// Python lets us take the signal, but not look at it.
bool is_sigint_pending() {
  const PyGILState_STATE state = take_gil_or_wait(PyGILState_Ensure);
  const bool pending = PyOS_InterruptOccurred();
  if (pending) put_sigint_back();
  PyGILState_Release(state);
  return pending;
}

void async_eval_outside_transforms(std::span<const Array> arrays) {
  if (std::ranges::any_of(arrays, [](const Array& a) { return a.value()->is_traced(); })) {
    fail("async_eval", "Not allowed on an array that a transform is tracing. Use eval.");
  }
  async_eval(arrays);
}

// On the C API, since a small evaluation costs less than nanobind's handling of *args.
template <void (*evaluate)(std::span<const Array>)>
PyObject* eval_trees(PyObject*, PyObject* const* trees, Py_ssize_t count) {
  return guarded<PyObject*>(nullptr, [&] {
    Arrays arrays;
    for (PyObject* tree : std::span(trees, count)) collect_arrays(tree, arrays);
    evaluate(arrays);
    return Py_NewRef(Py_None);
  });
}

PyMethodDef functions[] = {
    {"eval", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(eval_trees<eval>)),
     METH_FASTCALL,
     "eval($module, /, *args)\n--\n\n"
     "Compute the arrays in the arguments, which may be nested lists, tuples and dicts."},
    {"async_eval",
     reinterpret_cast<PyCFunction>(
         reinterpret_cast<void*>(eval_trees<async_eval_outside_transforms>)),
     METH_FASTCALL,
     "async_eval($module, /, *args)\n--\n\n"
     "Like `eval`, but it does not wait for the GPU. Work on the CPU is done when it returns."},
    {},
};

size_t buffer_size(const Arrays& arrays) {
  std::set<const Storage*> seen;
  size_t bytes = 0;
  for (const Array& array : arrays) {
    if (!array.value()->is_ready()) fail("get_array_buffer_size", "Evaluate the arrays first.");
    const Storage* storage = array.tensor().storage.get();
    if (seen.insert(storage).second) bytes += storage->bytes;
  }
  return bytes;
}

void bind_memory(nb::module_& module) {
  module.def(
      "get_active_memory", [] { return memory_counters().active; },
      "The bytes that arrays hold now, leaving out the cache and mapped files.");
  module.def(
      "get_peak_memory", [] { return memory_counters().peak; },
      "The most active memory, in bytes, since the start or the last reset.");
  module.def(
      "get_cache_memory", [] { return memory_counters().cached; },
      "The bytes of freed memory that are kept for reuse.");
  module.def(
      "get_memory_limit", [] { return memory_counters().limit; },
      "The bytes of active and cached memory past which nothing is cached.");
  module.def("reset_peak_memory", &reset_peak_memory, "Start measuring the peak again.");
  module.def("set_memory_limit", &set_memory_limit, "limit"_a,
             "Set the bytes in use past which nothing is cached, and return the former limit.");
  module.def("set_cache_limit", &set_cache_limit, "limit"_a,
             "Set the most bytes to keep for reuse, and return the former limit.");
  module.def("clear_cache", &clear_cache, "Give the cached memory back to the system.");
  module.def("get_copied_bytes", &copied_bytes,
             "The bytes that updates have copied because their target was still in use.");
  module.def("buffer_size", &buffer_size, "arrays"_a);
}

void bind_processor(nb::module_& module) {
  module.def("get_num_threads", &thread_count, "How many threads large work uses.");
  module.def(
      "set_num_threads",
      [](int count) {
        const GraphLock lock;
        set_thread_count(count);
      },
      "count"_a, "Choose how many threads large work uses.");
  module.def(
      "instruction_set", [] { return cpu::loops().name; }, "The name of the CPU kernels in use.");
  module.def("instruction_sets", &cpu::available_instruction_sets,
             "The names of the kernels that this CPU can run, best first.");
  module.def(
      "set_instruction_set",
      [](std::string_view name) {
        const GraphLock lock;
        cpu::select_instruction_set(name);
      },
      "name"_a);
  module.def("set_fusion", &set_fusion, "enabled"_a);

  const char* forced = std::getenv("LAZULITE_ISA");
  if (forced && *forced) cpu::select_instruction_set(forced);
}

void bind_profile(nb::module_& module) {
  module.def("start_profile", [] {
    const GraphLock lock;
    start_profile();
  });
  module.def("stop_profile", [] {
    const GraphLock lock;
    nb::list rows;
    for (const auto& [name, calls, seconds, bytes] : stop_profile()) {
      rows.append(nb::make_tuple(name, calls, seconds, bytes));
    }
    return rows;
  });
}

}  // namespace

void bind_runtime(nb::module_& module) {
  set_wakeup_fd = nb::object(nb::module_::import_("_signal").attr("set_wakeup_fd")).release();
  embedder() = {without_gil, check_signals, is_sigint_pending};
  // A child must not inherit a graph that another thread was halfway through.
  nb::module_::import_("os").attr("register_at_fork")(
      "before"_a = nb::cpp_function(&GraphLock::acquire),
      "after_in_parent"_a = nb::cpp_function(&GraphLock::release),
      "after_in_child"_a = nb::cpp_function(&GraphLock::release_in_child));

  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw nb::python_error();
  bind_memory(module);
  bind_processor(module);
  bind_profile(module);
}

}  // namespace lazulite::python
