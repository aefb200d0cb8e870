/* Redirects a library's calls of the C library to a hook.
 *
 * It rewrites the library's table of imported functions, so it needs no preloading, and it sees
 * native code as well as Python's own. Every hooked function takes at most six integers or
 * pointers, so one signature fits them all.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef long (*function)(long, long, long, long, long, long);
/* Returns the call's result, or minus its errno. */
typedef long (*hook_function)(int slot, long *arguments);

#define SLOTS 48
static function originals[SLOTS];
static hook_function volatile hook;
static pid_t hooked_process;
static __thread int inside_hook;

void set_hook(hook_function new_hook) {
    hooked_process = getpid();
    hook = new_hook;
}

long call_original(int slot, long *a) { return originals[slot](a[0], a[1], a[2], a[3], a[4], a[5]); }

static long dispatch(int slot, long *arguments) {
    hook_function current = hook;
    if (!current || inside_hook || getpid() != hooked_process) return call_original(slot, arguments);
    inside_hook = 1;
    long result = current(slot, arguments);
    inside_hook = 0;
    if (result >= 0) return result;
    errno = -result;
    return originals[slot] == (function)opendir ? 0 : -1;
}

#define EIGHT(each, n) each(n##0) each(n##1) each(n##2) each(n##3) each(n##4) each(n##5) each(n##6) each(n##7)
#define ALL(each) EIGHT(each, 00) EIGHT(each, 01) EIGHT(each, 02) EIGHT(each, 03) EIGHT(each, 04) EIGHT(each, 05)
#define DEFINE(slot) \
    static long stub_##slot(long a, long b, long c, long d, long e, long f) { \
        return dispatch(slot, (long[]){a, b, c, d, e, f}); \
    }
#define LIST(slot) stub_##slot,
ALL(DEFINE)
static function stubs[SLOTS] = {ALL(LIST)};

/* Gives a function a slot, and returns its stub, or NULL if the C library lacks it. */
function stub_for(int slot, const char *symbol) {
    originals[slot] = slot < SLOTS ? (function)dlsym(RTLD_DEFAULT, symbol) : NULL;
    return originals[slot] ? stubs[slot] : NULL;
}

struct request {
    const char *library, *symbol;
    function stub;
    int redirected;
};

static int redirect_in(struct dl_phdr_info *object, size_t size, void *data) {
    struct request *request = data;
    if (strcmp(object->dlpi_name, request->library)) return 0;
    ElfW(Addr) found[DT_NUM] = {0};
    for (const ElfW(Phdr) *at = object->dlpi_phdr; at < object->dlpi_phdr + object->dlpi_phnum; at++)
        if (at->p_type == PT_DYNAMIC)
            for (ElfW(Dyn) *entry = (void *)(object->dlpi_addr + at->p_vaddr); entry->d_tag; entry++)
                if (entry->d_tag < DT_NUM) found[entry->d_tag] = entry->d_un.d_ptr;
    ElfW(Addr) tables[][2] = {{found[DT_JMPREL], found[DT_PLTRELSZ]}, {found[DT_RELA], found[DT_RELASZ]}};
    for (int table = 0; table < 2; table++) {
        ElfW(Rela) *entry = (void *)tables[table][0], *end = (void *)(tables[table][0] + tables[table][1]);
        for (; entry < end; entry++) {
            ElfW(Sym) *symbol = (ElfW(Sym) *)found[DT_SYMTAB] + ELF64_R_SYM(entry->r_info);
            if (strcmp((char *)found[DT_STRTAB] + symbol->st_name, request->symbol)) continue;
            ElfW(Addr) place = object->dlpi_addr + entry->r_offset;
            if (mprotect((void *)(place & -getpagesize()), 1, PROT_READ | PROT_WRITE)) continue;
            *(function *)place = request->stub;
            request->redirected++;
        }
    }
    return 0;
}

/* Sends a library's calls of a function to a stub. The program itself is the library "". */
int redirect(const char *library, const char *symbol, function stub) {
    struct request request = {library, symbol, stub, 0};
    dl_iterate_phdr(redirect_in, &request);
    return request.redirected;
}

static int note_name(struct dl_phdr_info *object, size_t size, void *each) {
    ((void (*)(const char *))each)(object->dlpi_name);
    return 0;
}

void for_each_library(void (*each)(const char *)) { dl_iterate_phdr(note_name, each); }
