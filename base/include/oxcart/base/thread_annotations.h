#pragma once

// Clang's thread-safety annotations, which -Wthread-safety checks. Other compilers ignore them.
// Clang checks a lambda as a function of its own, so one that runs under a lock has to say so:
//   changed_.wait(lock, [this]() OXCART_REQUIRES(mutex_) { return is_closed_; });

#ifdef __clang__
#define OXCART_THREAD_ANNOTATION(attribute) __attribute__((attribute))
#else
#define OXCART_THREAD_ANNOTATION(attribute)
#endif

/// The member may be used only under the lock, or only on the executor.
#define OXCART_GUARDED_BY(lock) OXCART_THREAD_ANNOTATION(guarded_by(lock))
/// Likewise, for what the member points to.
#define OXCART_PT_GUARDED_BY(lock) OXCART_THREAD_ANNOTATION(pt_guarded_by(lock))

/// The function's caller must hold the locks.
#define OXCART_REQUIRES(...) OXCART_THREAD_ANNOTATION(requires_capability(__VA_ARGS__))
/// The function's caller must not hold the locks.
#define OXCART_EXCLUDES(...) OXCART_THREAD_ANNOTATION(locks_excluded(__VA_ARGS__))
#define OXCART_ACQUIRE(...) OXCART_THREAD_ANNOTATION(acquire_capability(__VA_ARGS__))
#define OXCART_TRY_ACQUIRE(...) OXCART_THREAD_ANNOTATION(try_acquire_capability(__VA_ARGS__))
#define OXCART_RELEASE(...) OXCART_THREAD_ANNOTATION(release_capability(__VA_ARGS__))
/// Once the function has returned, its caller is taken to hold the lock.
#define OXCART_ASSERT_CAPABILITY(lock) OXCART_THREAD_ANNOTATION(assert_capability(lock))
/// Locking what the function returns counts as locking `lock`.
#define OXCART_RETURN_CAPABILITY(lock) OXCART_THREAD_ANNOTATION(lock_returned(lock))

#define OXCART_CAPABILITY(kind) OXCART_THREAD_ANNOTATION(capability(kind))
#define OXCART_SCOPED_CAPABILITY OXCART_THREAD_ANNOTATION(scoped_lockable)

/// For a function whose locking Clang cannot follow. A comment says why it is safe.
#define OXCART_NO_THREAD_SAFETY_ANALYSIS OXCART_THREAD_ANNOTATION(no_thread_safety_analysis)
