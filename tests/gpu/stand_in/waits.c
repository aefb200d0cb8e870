// The driver's waits. Copies in `driver.c` end at once, so only the default stream has work left.
extern long training;
int unsafe_call(void);

// The tests read this: the waits for a busy default stream, each as long as a training step.
long default_waits;

int cuStreamSynchronize(long stream) {
    if (training && !stream) __sync_add_and_fetch(&default_waits, 1);
    return unsafe_call();
}
